"""What the rough models of the kernels' times share. All are in cycles of a multiprocessor."""

LAUNCH_CYCLES = 3000
MEMORY_BYTES_A_CYCLE = 11  # this and the next are for each multiprocessor
SUMMED_BYTES_A_CYCLE = 12  # of a gradient's parts


class KernelPlan:
    """How one of a convolution's kernels would run it."""

    cycles: float

    def beats(self, other_cycles: float) -> bool:
        """Tests replace this, to use a kernel wherever it fits."""
        return self.cycles < other_cycles
