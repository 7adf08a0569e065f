"""`pull`: choose by certificate, then fetch by digest."""

from dataclasses import dataclass
from pathlib import Path

from envbuilder.certificate.model import Certificate
from envbuilder.image import apptainer, engine
from envbuilder.publish.connection import connect
from envbuilder.publish.reference import Repository
from envbuilder.publish.registry import Registry
from envbuilder.publish.selection import Criteria, choose
from envbuilder.publish.signing import Cosign
from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter


@dataclass(frozen=True)
class Pulled:
    image: str  # by digest
    certificate: Certificate
    signed: bool
    command: str


def pull(
    repository: Repository,
    criteria: Criteria,
    reporter: Reporter,
    *,
    key: str | None = None,
    sif: Path | None = None,
) -> Pulled:
    if criteria.request.extras.conda:
        raise BadInput(
            "pull cannot choose by conda packages.", hint="Leave them out, or name the image's tag."
        )
    cosign = Cosign(key, "verify") if key is not None else None
    if sif:
        apptainer.check_destination(sif)
    with connect(repository) as connection, reporter.step(f"Read the certificates in {repository}"):
        candidate, passed_over = choose(Registry(connection), criteria, cosign)
    for line in passed_over:
        reporter.say(f"note: {line}")
    tested = {gpu.capability for gpu in candidate.certificate.tested_gpus}
    for gpu in dict.fromkeys(gpu for gpu in criteria.machine.gpus if tested and gpu.capability not in tested):
        reporter.say(f"note: it has code for the {gpu.name}, and was certified on another GPU")
    reference = repository.at(candidate.digest)
    if sif:
        login = connection.login
        pair = (login.user, login.secret) if login and login.user is not None else None
        apptainer.pull(
            reference, candidate.config_digest, sif, reporter, plain_http=connection.plain_http, login=pair
        )
    else:
        engine.pull(reference, reporter)
    command = apptainer.example_command(sif) if sif else engine.example_command(reference)
    return Pulled(reference, candidate.certificate, bool(cosign), command)
