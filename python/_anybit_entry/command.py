"""The `anybit` program. It is outside the package so that it runs before that is imported."""

import signal


def main() -> int:
    # Until the command can answer Ctrl-C, and afterwards, that ends the process without a word.
    usual = signal.getsignal(signal.SIGINT)
    silent = signal.SIG_DFL if usual is signal.default_int_handler else usual
    signal.signal(signal.SIGINT, silent)
    from anybit import cli

    signal.signal(signal.SIGINT, usual)
    try:
        return cli.main()
    finally:
        signal.signal(signal.SIGINT, silent)
