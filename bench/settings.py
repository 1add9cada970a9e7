"""What a run of the benchmark is asked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    threads: int
    #: The `llama-bench` and `llama-batched-bench` commands of further peers, by the peers' names.
    llama_benches: dict[str, str]
    batched_benches: dict[str, str]
    #: Fewer files and fewer rounds.
    short: bool
    #: For the suites `models`, `families` and `narrow`, only these.
    types: tuple[str, ...] = ()
    #: For the suite `drafting`: that program, and llama.cpp's convert_hf_to_gguf.py.
    llama_server: tuple[str, str] | None = None

    @property
    def rounds(self) -> int:
        """The most that a whole model takes beside its peers."""
        return 3 if self.short else 30
