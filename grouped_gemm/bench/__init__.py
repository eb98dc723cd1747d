"""The benchmark: python -m grouped_gemm.bench. Its command line is its only public interface."""
