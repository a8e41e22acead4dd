"""Compression. The modules are imported late, because the ranks under MPI do not need torch."""


def measure_speed():
    from benchmarks.compression import speed

    speed.main()


def measure_accuracy():
    from benchmarks.compression import accuracy

    accuracy.main()
