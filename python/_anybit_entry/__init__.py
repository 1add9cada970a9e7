"""What bitsandbytes calls when it is imported.

bitsandbytes fails to import if this raises. So it is outside the `anybit` package, where it can
also survive an `anybit` that does not load.
"""

import contextlib
import os
import warnings


def is_disabled() -> bool:
    return os.environ.get("ANYBIT_DISABLE", "").strip().lower() not in (
        "",
        "0",
        "false",
        "no",
        "off",
    )


def register() -> None:
    if is_disabled():
        return
    try:
        from anybit.bnb import activate

        warning = activate()
    except Exception as error:
        warning = f"anybit leaves bitsandbytes alone, because it failed to start: {error}"
    if warning:
        with contextlib.suppress(RuntimeWarning):  # Under -W error it would be raised.
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
