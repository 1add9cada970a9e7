"""Speech by espeak-ng, and its files in other forms."""

import io

import av
import numpy as np

from command import run

SENTENCE = "Today the weather is very nice, and we will go for a walk."


def speak(path, text=SENTENCE, voice="en-us"):
    """Writes a WAV file. Gives its samples at 16 kHz."""
    run("espeak-ng", "-v", voice, "-s", "150", "-w", path, text)
    resampler = av.AudioResampler("s16", "mono", 16000)
    with av.open(str(path)) as file:
        frames = [
            one for frame in [*file.decode(audio=0), None] for one in resampler.resample(frame)
        ]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]) / np.float32(2**15)


def encoded(samples, container, codec, rate=48000, layout="stereo"):
    with av.open(data := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return data.getvalue()
