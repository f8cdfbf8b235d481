from pkgutil import resolve_name

from gates.common.process import run_process


def run() -> None:
    run_process(lambda: resolve_name("gates.cli:main")())


if __name__ == "__main__":
    run()
