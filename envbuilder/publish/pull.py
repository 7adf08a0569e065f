"""`pull`: choose by certificate, then fetch by digest."""

import functools
from dataclasses import dataclass
from pathlib import Path

from envbuilder.certificate.model import Certificate
from envbuilder.image import apptainer, engine
from envbuilder.publish.reference import Repository
from envbuilder.publish.registry import Registry
from envbuilder.publish.selection import Criteria, choose
from envbuilder.publish.signing import Cosign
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
    cosign = Cosign(key, "verify") if key is not None else None
    if sif:
        apptainer.check_destination(sif)
    with reporter.step(f"Read the certificates in {repository}"):
        registry = Registry(repository)
        candidate, passed_over = choose(registry, criteria, cosign)
    for line in passed_over:
        reporter.say(f"note: {line}")
    tested = {gpu.capability for gpu in candidate.certificate.tested_gpus}
    for gpu in dict.fromkeys(gpu for gpu in criteria.machine.gpus if tested and gpu.capability not in tested):
        reporter.say(f"note: it has code for the {gpu.name}, and was certified on another GPU")
    reference = repository.at(candidate.digest)
    if sif:
        download = functools.partial(registry.download, candidate.digest)
        apptainer.convert(download, candidate.config_digest, sif, reporter)
    else:
        engine.pull(reference, reporter)
    command = apptainer.example_command(sif) if sif else engine.example_command(reference)
    return Pulled(reference, candidate.certificate, bool(cosign), command)
