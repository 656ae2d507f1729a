"""Checks that a model can be fetched and is one that is served. It loads no weights."""

from triptych.errors import StartupError
from triptych_cli.doctor.finding import Finding, Verdict
from triptych_cli.extras import require
from triptych_cli.launch.process import quieten_libraries


def check_model(name: str, revision: str | None) -> Finding:
    try:
        require("service")
        quieten_libraries()
        from triptych.models.checkpoint import Checkpoint

        checkpoint = Checkpoint(name, revision)
    except StartupError as error:
        return Verdict.FAIL, str(error)
    kind = "an adapter of " if checkpoint.adapter else ""
    commit = f", at commit {checkpoint.commit}" if checkpoint.commit else ""
    return Verdict.OK, (
        f"{name} is {kind}{checkpoint.family.title}, with a context of "
        f"{checkpoint.context_tokens} tokens{commit}"
    )
