// Kernels for test_instructions.py. Each takes its results first.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#define KERNEL extern "C" __global__ void
#define I (blockIdx.x * blockDim.x + threadIdx.x)

// NVIDIA's maths library uses tables, local arrays, calls, carries and every rounding mode.
template <class T>
__device__ void maths(T* y, T x) {
  T all[] = {sin(x),        tan(x), exp(-fabs(x)), log(fabs(x)), tanh(x),  atan(x), cbrt(x),       pow(fabs(x), T(0.3)),
             fmod(x, T(3)), erf(x), rint(x),       round(x),     floor(x), 1 / x,   sqrt(fabs(x)), log1p(fabs(x))};
  for (int k = 0; k < 16; k++) y[16 * I + k] = all[k];
}
KERNEL maths32(float* y, float* x) { maths(y, x[I]); }
KERNEL maths64(double* y, double* x) { maths(y, x[I]); }

KERNEL integers(long long* y, int* x) {
  int a = x[I], b = x[I ^ 1] >> 20 | 1;
  unsigned u = a;
  long long wide = (long long)a * x[I ^ 2] * 3;
  long long all[] = {a / b,
                     a % b,
                     u / 7,
                     wide / b,
                     __mulhi(a, b),
                     __mul64hi(wide, wide),
                     __popc(u),
                     __clz(u >> (b & 31)),
                     __brev(u),
                     __byte_perm(u, 0, 0x0123),
                     __funnelshift_l(u, u, b),
                     (short)a >> 3,
                     (signed char)(a >> 8),
                     min(u, unsigned(b)),
                     __float2int_rz(a * 4.f),
                     __dp4a(a, b, 5)};
  for (int k = 0; k < 16; k++) y[16 * I + k] = all[k];
}

KERNEL halves(half2* y, float* z, half2* x) {
  y[I] = __hmax2(__hmul2(x[I], x[I ^ 1]), __hsub2(__lowhigh2highlow(x[I]), x[I ^ 1]));
  z[I] = __bfloat162float(__float2bfloat16(__low2float(x[I])) * __float2bfloat16(3.f));
}

KERNEL across_lanes(int* y, int* x) {
  int a = x[I], all[] = {__shfl_up_sync(~0u, a, 3),  __shfl_down_sync(~0u, a, 2, 8), __shfl_xor_sync(~0u, a, 5),
                         __shfl_sync(~0u, a, 1, 16), int(__ballot_sync(~0u, a & 1)), __reduce_min_sync(~0u, a)};
  for (int k = 0; k < 6; k++) y[6 * I + k] = all[k];
}

__device__ __noinline__ int collatz(int n) { return n % 2 ? 3 * n + 1 : n / 2; }

KERNEL divergent(int* totals) {
  int steps = 0;
  for (int n = I + 1; n > 1; n = collatz(n)) steps++;
  steps = __reduce_add_sync(~0u, steps);
  if (I % 32 == 0) totals[I / 32] = steps;
}

KERNEL histogram(float* sums, int* largest, int* x) {
  __shared__ int counts[8];
  if (threadIdx.x < 8) counts[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&counts[x[I] & 7], 1), atomicMax(largest, x[I]);
  __syncthreads();
  if (threadIdx.x < 8) atomicAdd(&sums[threadIdx.x], counts[threadIdx.x]);
}

// y[16][8] = a[16][16] b[16][8], through cp.async and ldmatrix.
KERNEL product16(float* y, half* a, half* b) {
  __shared__ __align__(16) half as[16][16], bs[16][8];
  unsigned lane = threadIdx.x, p[4], q[2];
  __pipeline_memcpy_async(&as[0][0] + 8 * lane, a + 8 * lane, 16);
  if (lane < 16) __pipeline_memcpy_async(bs[lane], b + 8 * lane, 16, 4);  // The last two columns become zeros.
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
               : "l"(&as[lane % 16][lane / 16 * 8]));
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.b16 {%0,%1}, [%2];" : "=r"(q[0]), "=r"(q[1]) : "l"(bs[lane % 16]));
  float c[4] = {};
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]), "r"(q[0]), "r"(q[1]));
  for (int k = 0; k < 4; k++) y[(lane / 4 + k / 2 * 8) * 8 + lane % 4 * 2 + k % 2] = c[k];
}

// y[16][8] = a[16][8] b[8][8] in tf32.
KERNEL product32(float* y, unsigned* a, unsigned* b) {
  int g = threadIdx.x / 4, t = threadIdx.x % 4;
  float c[4] = {};
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[8 * g + t]), "r"(a[8 * g + 64 + t]), "r"(a[8 * g + t + 4]), "r"(a[8 * g + 68 + t]), "r"(b[8 * t + g]),
        "r"(b[8 * t + 32 + g]));
  for (int k = 0; k < 4; k++) y[(g + k / 2 * 8) * 8 + 2 * t + k % 2] = c[k];
}
