#pragma once

// Marks functions compiled for both host and device. Constexpr functions do not need it.
#ifdef __CUDACC__
#define ALLRAIL_PORTABLE __host__ __device__
#else
#define ALLRAIL_PORTABLE
#endif
