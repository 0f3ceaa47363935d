"""Asks XLA about functions that take a whole step's arguments."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.devices import HOST_DEVICE, Device
from lowtide.devices import deviceless
from lowtide.graph.compilation import Compilation, Instruction, count_kernels
from lowtide.notices import caution
from lowtide.runtime import one_program

_REASON_SHOWN = 300  # characters


class Compiler:
    """Compiles functions with the signature of `concrete`, each only once."""

    def __init__(self, concrete: Any, device: Device) -> None:
        self.device = device
        captured = concrete.captured_inputs
        given = concrete.inputs[: len(concrete.inputs) - len(captured)]
        specs = list(map(tf.TensorSpec.from_tensor, given))
        self._arguments = private.XlaArguments(
            specs, captured, HOST_DEVICE if device.card else device.name
        )
        self._obstacles: dict[str, str | None] = {}
        self._modules: dict[str, str] = {}
        """The StableHLO of functions that have yet to be compiled for a card that is not here."""
        self._reports: dict[str, Compilation | None] = {}

    def obstacle(self, function: str) -> str | None:
        """Say why a function cannot be translated for XLA, if it cannot. It is not compiled."""
        if function not in self._obstacles:
            self._obstacles[function] = self._translate(function)
        return self._obstacles[function]

    def report(self, function: str) -> Compilation | None:
        """Compile a function for the GPU, and describe it. None if there is no compiler."""
        if self.device.gpu and one_program.may_compile() and function not in self._reports:
            self._reports[function] = self._compile(function)
        return self._reports.get(function)

    def allocated(self, function: str) -> int | None:
        """Return the bytes that a function allocates on this machine's device."""
        return allocated(function, self._arguments)

    def _translate(self, function: str) -> str | None:
        """Return any obstacle. Translating takes seconds, so its result is kept if it is needed."""
        if self.device.card is None or not deviceless.is_installed():
            return obstacle(function, self._arguments)
        try:
            self._modules[function] = private.stablehlo(function, self._arguments)
        except ValueError as error:
            return _reason(error)
        return None

    def _compile(self, function: str) -> Compilation | None:
        if self.device.card is None:
            module = _optimized(function, self._arguments)
            return module and count_kernels(_allocated_by(module), _instructions(module))
        if not deviceless.is_installed() or self.obstacle(function):
            return None
        # JAX's compiler reads StableHLO alone, in which a conversion to the same type is a copy.
        text = self._modules.pop(function).replace("mhlo.copy", "stablehlo.convert")
        return deviceless.compile_for(self.device.card, text)


def obstacle(function: str, arguments: private.XlaArguments) -> str | None:
    """Say why a function cannot be translated for XLA, if it cannot."""
    try:
        private.translate(function, arguments)
    except ValueError as error:
        return _reason(error)
    return None


def allocated(function: str, arguments: private.XlaArguments) -> int | None:
    """Return the bytes that XLA would allocate for a function; None if it cannot compile it."""
    module = _optimized(function, arguments)
    return module and _allocated_by(module)


def _optimized(function: str, arguments: private.XlaArguments) -> Any:
    """Return the compiled module, or None if XLA cannot compile the function.

    An operation that XLA does not know is no surprise. Any other failure is worth a warning.
    """
    try:
        return private.optimized_hlo(function, arguments)
    except ValueError as error:
        if obstacle(function, arguments) is None:
            caution(
                f"XLA failed to compile a program, so its memory is estimated: {_reason(error)}"
            )
        return None


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:_REASON_SHOWN]


def _allocated_by(module: Any) -> int:
    buffers = module.buffer_assignment.buffer_allocations
    return sum(b.size for b in buffers if not (b.is_entry_computation_parameter or b.is_constant))


def _instructions(module: Any) -> Iterator[Instruction]:
    hlo = module.hlo_module
    entry = next(each for each in hlo.computations if each.id == hlo.entry_computation_id)
    for each in entry.instructions:
        yield Instruction(each.id, _type(each.shape), each.opcode, list(each.operand_ids))


def _type(shape: Any) -> str:
    """Write a ShapeProto as HLO's text does."""
    kinds = shape.DESCRIPTOR.fields_by_name["element_type"].enum_type.values_by_number
    own = f"{kinds[shape.element_type].name.lower()}{list(shape.dimensions)}".replace(" ", "")
    return " ".join([own, *map(_type, shape.tuple_shapes)])
