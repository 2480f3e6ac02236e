"""The gradient of an elementwise function."""

from steelkit._ir.problems import MapProblem
from steelkit._ops.tape.tape import Tape


def pull_back_map(tape: Tape, problem: MapProblem) -> None:
    values, gradients = tape.read(problem.inputs), tape.read_gradients(problem.outputs)
    tape.add(problem.inputs, tape.pull_back(problem.function, values, gradients))
