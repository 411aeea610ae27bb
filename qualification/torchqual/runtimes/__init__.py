"""What differs by back end."""

from torchqual.declare.runtime import Runtime
from torchqual.runtimes.aoti import PackageRuntime
from torchqual.runtimes.dynamo import DynamoRuntime
from torchqual.runtimes.external import ExternalRuntime
from torchqual.runtimes.inductor import InductorRuntime
from torchqual.runtimes.onnx import OnnxRuntime


def new_runtimes() -> list[Runtime]:
    """All are watched, since a variant is any function and may use any of them."""
    return [DynamoRuntime(), InductorRuntime(), PackageRuntime(), OnnxRuntime(), ExternalRuntime()]
