"""python -m grouped_gemm.tune: finds and stores the fastest algorithms for blaslt.matmul."""
