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
    #: For the suites `drafting` and `media`: that program, and llama.cpp's convert_hf_to_gguf.py.
    llama_server: tuple[str, str] | None = None
    #: For the suite `media`: names, and commands that take a WAV file as their last word.
    transcribers: tuple[tuple[str, str], ...] = ()

    @property
    def rounds(self) -> int:
        """The most that a whole model takes beside its peers."""
        return 3 if self.short else 30
