"""What a run of the benchmark is asked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    threads: int
    #: Commands that run further peers, by the peers' names.
    llama_benches: dict[str, str]
    #: Fewer files and fewer rounds.
    short: bool
