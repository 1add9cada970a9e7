"""A recording's samples at 16 kHz, a little at a time, so that a long one takes no more memory."""

import contextlib
import io
import os
from collections.abc import Generator, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

from anybit._core import FileError, FormatError, InvalidArgument
from anybit.system.files import expand

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Samples: TypeAlias = NDArray[np.float32]

Audio: TypeAlias = "str | os.PathLike[str] | bytes | BinaryIO | NDArray[np.floating[Any]]"

SAMPLE_RATE = 16000
#: FFmpeg also knows playlists, whose entries it would open.
_CONTAINERS = "aac,ac3,aiff,amr,asf,au,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
#: No speech is quieter than this.
QUIETEST = 2**-11
_FRAME = SAMPLE_RATE // 5
#: Speech always swells by more than this, from one frame to another.
_SWELL = 1.1


def _levels(samples: "Samples") -> "Samples":
    """Of each frame. They are those of the samples' changes, in which a hum hides nothing."""
    import numpy as np

    changes = np.diff(samples)
    return np.asarray(changes[: len(changes) // _FRAME * _FRAME].reshape(-1, _FRAME).std(axis=1))


def is_steady(samples: "Samples") -> bool:
    """Whether no frame is much louder than is usual."""
    import numpy as np

    levels = _levels(samples)
    return len(levels) > 2 and bool(levels.max() < _SWELL * np.median(levels))


def pause_before_sound(samples: "Samples") -> int:
    """The samples of silence or steady noise at the start, if something louder follows them."""
    import numpy as np

    silent, levels = int((abs(samples - samples[0]) > 2 * QUIETEST).argmax()), _levels(samples)
    louder = int((levels > _SWELL * np.median(levels[:5])).argmax()) if len(levels) else 0
    return max(silent, (louder - 1) * _FRAME)


class Recording:
    def __init__(self, source: Audio, name: str | None = None) -> None:
        """It opens nothing yet."""
        is_path = isinstance(source, str | os.PathLike)
        self._source = source
        self._name = str(source) if is_path else name or "the recording"
        self._pieces = self._read()
        self._held: list[Samples] = []
        #: As the file states it, once it is open. It may be 0.
        self.seconds = 0.0

    def _frames(self, container: Any) -> Iterator[Any]:
        import av

        if not container.streams.audio:
            raise FormatError(f"{self._name} has no sound")
        self.seconds = (container.duration or 0) / av.time_base
        fault, has_frames = None, False
        for packet in container.demux(container.streams.best("audio")):
            try:
                frames = packet.decode()
            except av.InvalidDataError as error:  # Such as the tags between files that were joined.
                frames, fault = [], error
            has_frames |= bool(frames)
            yield from frames
        if fault and not has_frames:
            raise fault

    def _decode(self, file: BinaryIO) -> "Iterator[Samples]":
        import av
        import numpy as np

        # Before version 19, which Python 3.10 cannot have, a tag that is not UTF-8 is an error.
        tags: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}
        try:
            with av.open(file, "r", options={"format_whitelist": _CONTAINERS}, **tags) as container:
                # Files that were joined may change their form midway.
                forms = groupby(
                    self._frames(container), lambda f: (f.rate, f.layout.name, f.format.name)
                )
                for _, frames in forms:
                    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
                    for given in (frames, [None]):
                        for frame in given:
                            for mono in resampler.resample(frame):
                                yield mono.to_ndarray()[0] / np.float32(2**15)
        except (av.FFmpegError, EOFError):
            raise FormatError(
                f"{self._name} is damaged, or is no sound file such as WAV, MP3, M4A, Ogg or WebM"
            ) from None

    def _read(self) -> "Generator[Samples]":
        import numpy as np

        source = self._source
        if isinstance(source, np.ndarray):
            if source.ndim != 1 or source.dtype.kind != "f" or not np.all(abs(source) < 2**7):
                raise InvalidArgument("samples must be one dimension of floats from -1 to 1")
            self.seconds = len(source) / SAMPLE_RATE
            for start in range(0, len(source), SAMPLE_RATE):
                yield source[start : start + SAMPLE_RATE].astype(np.float32)
            return
        with contextlib.ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                try:
                    source = stack.enter_context(expand(source).open("rb"))
                except OSError as error:
                    raise FileError(f"cannot read {self._name}: {error.strerror}") from None
            elif isinstance(source, bytes | bytearray | memoryview):
                source = io.BytesIO(source)
            elif not hasattr(source, "read"):
                raise InvalidArgument(
                    f"audio is {source!r:.60}, but must be a path, bytes or an array of samples"
                )
            yield from self._decode(source)

    def peek(self, count: int) -> "Samples":
        """The next samples, of which there are fewer only at the end."""
        import numpy as np

        missing = count - sum(map(len, self._held))
        while missing > 0 and (piece := next(self._pieces, None)) is not None:
            self._held.append(piece)
            missing -= len(piece)
        self._held = [np.concatenate([np.empty(0, np.float32), *self._held])]
        return self._held[0][:count]

    def skip(self, count: int) -> None:
        """Some of those that `peek` has given."""
        self._held = [self._held[0][count:]]

    def close(self) -> None:
        self._pieces.close()
