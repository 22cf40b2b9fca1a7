"""The loop in which a thread takes a kernel's tasks in turn, and the start of an OpenMP team on that loop.

A kernel is a module whose function `run` takes one task (`Task`). The modules here are the same for every kernel.
"""

from typing import Any, NamedTuple, TypeVar

from .builder import INDEX, INT, POINTER, VOID, Array, Builder, Type, Value

ALIGNMENT = 64  # bytes: a thread's scratch memory, and each array in it, starts at a cache line

_ENVIRONMENT = Type("i64", 8)  # has room for a C library's fenv_t
_TIME = Type("i64", 2)  # a timespec

Words = TypeVar("Words", bound=NamedTuple)


class Task:
    """The function of a kernel, with its parameters."""

    def __init__(self) -> None:
        self.builder = Builder(POINTER, POINTER, INDEX, POINTER)
        words, self.scratch, self.number, self._is_stopped = self.builder.parameters
        self.words = self.builder.array(words, INDEX)  # the arguments, which are the same for all tasks

    def arguments(self, record: type[Words]) -> Words:
        """The first words, by their names."""
        return record._make(map(self.words.get, range(len(record._fields))))

    def is_stopped(self) -> Value:
        """Whether the call was interrupted. A task that may take long asks this often."""
        return _shared(self._is_stopped).differs(0)


class Queue(NamedTuple):
    """The 8-byte words that the threads of a call share. The first and the last are in different cache lines."""

    taken: Any  # the number of tasks that threads have started
    joined: Any  # the number of threads that have come
    tasks: Any
    threads: Any  # any further threads of a team leave at once
    kernel: Any
    words: Any
    scratch: Any
    scratch_bytes: Any  # for each thread
    deadline: Any  # nanoseconds, after which a team starts no task
    is_stopped: Any


def worker_source() -> str:
    """`run(queue)` takes tasks until none is left."""
    builder = Builder(POINTER)
    _work(builder, builder.array(builder.parameters[0], INDEX), clock=None)
    return builder.finish("run")


def team_source(clock: int) -> str:
    """`run(queue, size)` has the caller's OpenMP team of that size take tasks, until the deadline by this clock.

    The team's threads round as the caller does, which may flush subnormal numbers to 0.
    """
    member = Builder(POINTER)
    given, own = member.array(member.parameters[0], INDEX), member.allocate(_ENVIRONMENT)
    member.call_function("fegetenv", INT, own)
    member.call_function("fesetenv", INT, given.after(1).pointer)
    _work(member, member.array(given.get(0), INDEX), clock)
    member.call_function("fesetenv", INT, own)
    member.finish("member", linkage="internal")

    builder = Builder(POINTER, INDEX, module=member.module)
    queue, size = builder.parameters
    shared = builder.array(builder.allocate(INDEX._replace(lanes=2 * _ENVIRONMENT.lanes)), INDEX)
    builder.emit(f"store {queue}, {shared.pointer}")
    builder.call_function("fegetenv", INT, shared.after(1).pointer)
    start = Value(builder, POINTER, "@member")
    builder.call_function("GOMP_parallel", VOID, start, shared.pointer, size.to("i32"), builder.value(0, INT))
    return builder.finish("run")


def _work(builder: Builder, words: Array, clock: int | None) -> None:
    places = Queue(*(words.after(n).pointer for n in range(len(Queue._fields))))
    queue, one = Queue(*map(_shared, places)), builder.value(1, INDEX)
    kernel, arguments = (builder.array(each, INDEX).pointer for each in (queue.kernel, queue.words))
    with builder.when((thread := fetch_add(places.joined, one)) < queue.threads):
        scratch = builder.array(queue.scratch + thread * queue.scratch_bytes, INDEX).pointer
        with builder.repeat() as go_on_if:
            number = fetch_add(places.taken, one)
            go_on_if((number < queue.tasks) & _shared(places.is_stopped).equals(0))
            builder.emit(f"call void {kernel.name}({arguments}, {scratch}, {number}, {places.is_stopped})")
            if clock is not None:
                now = builder.array(builder.allocate(_TIME), INDEX)
                builder.call_function("clock_gettime", INT, builder.value(clock, INT), now.pointer)
                go_on_if(now.get(0) * 10**9 + now.get(1) < queue.deadline)


def fetch_add(counter: Value, amount: Value) -> Value:
    """Adds to a word that threads share, and returns what it held."""
    return counter.builder.define(INDEX, f"atomicrmw add {counter}, {amount} monotonic")


def _shared(word: Value) -> Value:
    return word.builder.define(INDEX, f"load atomic i64, {word} monotonic, align 8")
