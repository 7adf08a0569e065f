"""`envbuilder`, demanding only the `lock` check: stand-in packages could pass no other.

This lives in the tests so that the product has no way to make a level easier to earn.
"""

from envbuilder import host
from envbuilder.certificate import evidence
from envbuilder.certify import plan
from envbuilder.cli.main import main

evidence.shortfalls = lambda _: []
host.gpu_present = lambda: bool(host.hardware().gpus)  # so that the tests can hide a real one
plan.mandatory = lambda *_, **__: {"lock"}
main()
