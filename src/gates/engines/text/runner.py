"""What the runners without token ids share."""

from typing import NoReturn

from gates.engines.protocols import Runner


class TextRunner(Runner):
    """Only the checks that need no ids are run on such a side."""

    def generate(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{type(self).__name__} gives no token ids")

    score_top = generate
