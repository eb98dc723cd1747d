// From sm_90 on, a kernel may start while the one before it in the stream ends.
#pragma once

namespace grouped_gemm {

// The next kernel may start, once each block has called this or ended.
__device__ inline void let_next_kernel_start() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Such a kernel calls this before it touches what an earlier one may write or read. The next kernel
// may then start in turn.
__device__ inline void follow_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  let_next_kernel_start();
}

}  // namespace grouped_gemm
