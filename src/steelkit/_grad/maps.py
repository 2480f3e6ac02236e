"""The gradient of an elementwise function."""

from steelkit._grad.tape import Tape
from steelkit._ir.problems import MapProblem


def pull_back_map(tape: Tape, problem: MapProblem) -> None:
    values, gradients = tape.read(problem.inputs), tape.read_gradients(problem.outputs)
    tape.add(problem.inputs, tape.pull_back(problem.function, values, gradients))
