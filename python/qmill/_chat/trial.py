"""The program that compiles a grammar on trial, before the process that runs the model does.

llguidance's own limits leave gaps. A long chain of `$ref` overflows its stack, which ends the
process, and a large `multipleOf` takes minutes.
"""

import resource

import llguidance

_THREAD_STACK_BYTES = 2 << 20  # What glibc gives a thread when the stack has no limit.

_BYTES = llguidance.LLTokenizer("byte")


def _halve_stack() -> None:
    """A grammar that compiles here then has room to spare on any thread."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    size = _THREAD_STACK_BYTES if soft == resource.RLIM_INFINITY else soft
    resource.setrlimit(resource.RLIMIT_STACK, (size // 2, hard))


def answer(grammar: str) -> None:
    """All that counts is that it returns."""
    llguidance.LLMatcher(_BYTES, grammar, log_level=0).compute_bitmask()


_halve_stack()
