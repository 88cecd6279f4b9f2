// The twin of kernels/nvidia/general/ptx.cl for a processor, and the built-ins that the kernel calls.
// What needs other threads is in threads.c.
#include "nvidia/general/records.cl"

uint thread_id(void), exchange(uint value, uint lane), to_half(float value), base_offset(ulong pointer);
ulong base_address(void);
float from_half(uint bits);
void pass(uint barrier), meet(uint barrier, uint count), pause_thread(void), fail(void), finish_products(void);
void queue_product(float *d, ulong a, ulong b, int rows, int type);
void load_matrices(uint *m, uint address), warp_product(float *d, const uint *a, const uint *b);

#define BUILT_IN __attribute__((overloadable))
BUILT_IN size_t get_local_id(uint axis) { return thread_id(); }
BUILT_IN size_t get_global_id(uint axis) { return thread_id(); }
BUILT_IN size_t get_global_size(uint axis) { return THREADS; }
BUILT_IN size_t get_num_groups(uint axis) { return 1; }
BUILT_IN uint clz(uint x) { return __builtin_clz(x); }
BUILT_IN uint mul_hi(uint a, uint b) { return (ulong)a * b >> 32; }
BUILT_IN ulong upsample(uint high, uint low) { return (ulong)high << 32 | low; }
BUILT_IN double rint(double x) { return __builtin_rint(x); }
BUILT_IN float rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
#define FROM_LIBM(name) BUILT_IN float name(float x) { return __builtin_##name##f(x); }
FROM_LIBM(fabs) FROM_LIBM(sqrt) FROM_LIBM(exp) FROM_LIBM(log) FROM_LIBM(log1p)

INLINE uint address_of(const local void *pointer) { return base_offset((ulong)pointer); }
INLINE local uint4 *at_address(uint address) { return (local uint4 *)(base_address() + address); }
INLINE void begin_kernel(void) {}
INLINE uint from_lane(uint value, uint lane) { return exchange(value, lane); }
INLINE uint warp_uniform(uint value) { return value; }
INLINE bool any_lane(bool condition) {
    uint any = condition;
    EACH(i, 5) any |= exchange(any, thread_id() % 32 ^ 1 << i);
    return any;
}
INLINE uint forgotten(uint value) { return value; }
INLINE uint swap_lanes(uint value, uint mask) { return exchange(value, thread_id() % 32 ^ mask); }
INLINE uint to_halves(float low, float high) { return to_half(low) | to_half(high) << 16; }
INLINE uint to_rectified_halves(float low, float high) { return to_halves(low < 0 ? 0 : low, high < 0 ? 0 : high); }
INLINE float2 from_halves(uint pair) { return (float2)(from_half(pair & 0xffff), from_half(pair >> 16)); }
INLINE uint to_bf16(float low, float high) { return as_uint(low) + 0x8000 >> 16 | as_uint(high) + 0x8000 & 0xffff0000; }
INLINE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
INLINE uint larger_halves(uint a, uint b) {
    const float2 x = from_halves(a), y = from_halves(b);
    return to_halves(max_or_nan(x.x, y.x), max_or_nan(x.y, y.y));
}
INLINE float quick_exp2(float x) { return __builtin_exp2f(x); }
INLINE float rough_tanh(float x) { return __builtin_tanhf(x); }
INLINE float quick_reciprocal(float x) { return 1.0f / x; }

INLINE void store_unit_if(bool wanted, uint to, uint4 v) {
    if (wanted) *at_address(to) = v;
}
INLINE void store_global_if(bool wanted, ulong to, uint4 v) {
    if (wanted) *(global uint4 *)to = v;
}
INLINE void store_word_if(bool wanted, ulong to, uint word) {
    if (wanted) *(global uint *)to = word;
}
INLINE void store_pair_if(bool wanted, ulong to, uint low, uint high) {
    if (wanted) *(global uint2 *)to = (uint2)(low, high);
}

// Copies land at once, and products happen as late as they may. So a stage that is loaded too soon shows.
INLINE void copy_bytes_async(uint to, ulong from, uint count) {
    if (to % 16 || to >= address_of(at_address(0)) + 1024 + LOCAL_BYTES || count && from % 16) fail();
    for (uint i = 0; i < 16; i++) ((local uchar *)at_address(to))[i] = i < count ? ((const global uchar *)from)[i] : 0;
}
INLINE void copy_async(uint to, ulong from) { copy_bytes_async(to, from, 16); }
INLINE void copy_async_if(bool wanted, uint to, ulong from, bool real) {
    if (wanted) copy_bytes_async(to, from, 16 * real);
}
INLINE void await_own_copies(void) {}
INLINE void fence_async_proxy(void) {}
INLINE void copy_bulk(uint to, ulong from, uint bytes, uint barrier) {
    for (uint i = thread_id() % 32 * 16; i < bytes; i += 32 * 16) copy_async(to + i, from + i);
}

// A barrier is its arrivals so far, and those of a phase.
#define ARRIVALS ((volatile local uint *)at_address(barrier))
INLINE void prepare_barrier(uint barrier, uint arrivals) { ARRIVALS[0] = 0, ARRIVALS[1] = arrivals; }
INLINE void arrive_after_copies(uint barrier) { ARRIVALS[0]++; }
INLINE void arrive_if(bool wanted, uint barrier) { ARRIVALS[0] += wanted; }
INLINE void sync_threads(void) { meet(0, THREADS); }
INLINE void sync_producers(void) { meet(2, PRODUCERS); }
INLINE void signal_threads(uint barrier, uint count) { exchange(0, 0), pass(barrier); }
INLINE void await_threads(uint barrier, uint count) { meet(barrier, count); }
INLINE void sync_consumers(void) { meet(1, CONSUMERS); }
INLINE void await_barrier(uint barrier, uint phase) {
    while (ARRIVALS[0] / ARRIVALS[1] % 2 == phase) pause_thread();
}

INLINE uint take_ticket(global uint *counter, uint last) {
    const uint ticket = *counter;
    *counter = ticket == last ? 0 : ticket + 1;
    return ticket;
}
INLINE void add_to_count(global uint *counter, uint count) { *counter += count; }
INLINE uint read_count(const global uint *counter) { return *counter; }
INLINE void await_count(const volatile global uint *counter, uint least) {
    while (*counter < least) pause_thread();
}
INLINE void add_integer(global long *to, long value) { *to += value; }
INLINE void add_double(global double *to, double value) { *to += value; }
INLINE uint read_from_host(ulong address) { return *(const global uint *)address; }
INLINE void tell_host(ulong address, uint byte) { *(global uchar *)address = byte; }

INLINE void begin_products(void) {}
INLINE void commit_products(void) {}
INLINE void await_products(float *d) { finish_products(), exchange(0, 0); }
INLINE void product(float *d, ulong a, ulong b, int rows, bool tf32) { queue_product(d, a, b, rows, HALF ? 0 : 1 + tf32); }
