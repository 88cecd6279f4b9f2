// As much of OpenCL C's standard header as the CPU kernels use. The PoCL wheel parses all of that header for each
// program, a tenth of a second every time, so on the wheel the host puts this file in its place.
#define VECTORS_OF(type)                                      \
    typedef type type##2 __attribute__((ext_vector_type(2))); \
    typedef type type##4 __attribute__((ext_vector_type(4))); \
    typedef type type##8 __attribute__((ext_vector_type(8))); \
    typedef type type##16 __attribute__((ext_vector_type(16)));
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef __SIZE_TYPE__ size_t;
VECTORS_OF(float) VECTORS_OF(int) VECTORS_OF(uint)

#define as_int4(x) __builtin_astype((x), int4)
#define as_int8(x) __builtin_astype((x), int8)
#define as_int16(x) __builtin_astype((x), int16)
#define as_float4(x) __builtin_astype((x), float4)
#define as_float8(x) __builtin_astype((x), float8)
#define as_float16(x) __builtin_astype((x), float16)
#define INFINITY __builtin_inff()
#define M_LOG2E_F 1.4426950408889634f
#define M_SQRT1_2_F 0.7071067811865476f

#define BUILT_IN __attribute__((overloadable))
#define PURE BUILT_IN __attribute__((const))
#define MATHS_OF(type) PURE type exp(type), fabs(type), log1p(type), sqrt(type);
PURE float sqrt(float);
MATHS_OF(float4) MATHS_OF(float8) MATHS_OF(float16)
PURE size_t get_global_id(uint), get_global_size(uint), get_local_id(uint);
BUILT_IN int atomic_inc(volatile global int *), atomic_add(volatile global int *, int), atomic_or(volatile global int *, int);
