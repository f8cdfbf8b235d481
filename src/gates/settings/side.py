"""One side of a comparison: a policy on some weights, a running server, or a recording of one."""

from dataclasses import dataclass, field

from gates.common.errors import InputError
from gates.settings.policy import Policy
from gates.settings.server import ServerSettings

SIDE_KEYS = ("policy", "baseline", "incumbent")


@dataclass
class SideSettings(Policy):
    """The config's sections `baseline`, `policy` and `incumbent`."""

    checkpoint: str | None = None
    """A checkpoint of the same model to take this side's weights from."""
    device: str | None = None
    """This side's device, where it is not the run's."""
    server: ServerSettings = field(default_factory=ServerSettings)
    """With a URL, this side is a running server."""
    recording: str | None = None
    """A file that `server.record` wrote, to use as this side."""
    scores: str | None = None
    """Under `gate=tasks`, a file of samples that lm-evaluation-harness logged, or a folder of them."""

    @property
    def remote(self) -> bool:
        """Whether it is a server, a recording or logged samples, so that no weights are loaded for it."""
        return (self.server.url, self.recording, self.scores) != (None, None, None)

    def validate(self, side: str) -> None:
        self.server.validate(f"{side}.server")
        if self.scores is not None:
            if self != SideSettings(self.name, scores=self.scores):
                raise InputError(f"{side}.scores holds answers that are scored. Remove the rest of {side}.")
        elif self.remote:
            self._validate_remote(side)
        super().validate(side)

    def _validate_remote(self, side: str) -> None:
        if self.server.url is not None and self.recording is not None:
            raise InputError(f"{side} has both server.url and recording. Remove one of the two.")
        plain = SideSettings(self.name, server=self.server, recording=self.recording)
        if changed := [name for name, value in vars(self).items() if value != getattr(plain, name)]:
            raise InputError(
                f"{side}.{changed[0]} cannot apply to a server, which runs as it was started. "
                "Remove it, and set that on the server."
            )
