// Every PTX instruction that the general kernel uses. The tests have a twin of this file that runs on a processor.
#include "nvidia/general/records.cl"

// The OpenCL compiler targets sm_90, but wgmma needs sm_90a. It is emitted as a PTX comment; the host uncomments
// it, changes the target, and builds the result as a binary.
#define SM90A "//sm_90a "

INLINE uint address_of(const local void *pointer) { return (uint)(size_t)pointer; }

INLINE local uint4 *at_address(uint address) { return (local uint4 *)(size_t)address; }

// The first build is wanted for its PTX alone. The host removes the exit, and tells the assembler to leave loops alone.
INLINE void begin_kernel(void) {
#if WGMMA
    asm volatile("exit; //sm_90 only");
    asm volatile("//no more unrolling");
#endif
}

INLINE uint from_lane(uint value, uint lane) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane));
    return value;
}

// Tells the compiler that the whole warp has this value, so that a branch on it is cheaper.
INLINE uint warp_uniform(uint value) { return from_lane(value, 0); }

INLINE bool any_lane(bool condition) {
    uint result;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.any.pred p, p, -1; selp.u32 %0, 1, 0, p; }"
                 : "=r"(result) : "r"((uint)condition));
    return result;
}

// The same value, but the compiler no longer knows it. What follows from it is then worked out anew, not kept in
// registers that the sums need.
INLINE uint forgotten(uint value) { return from_lane(value, value % 32); }

INLINE uint swap_lanes(uint value, uint mask) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(mask));
    return value;
}

INLINE uint to_halves(float low, float high) {
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// Zero for what is negative; a NaN stays.
INLINE uint to_rectified_halves(float low, float high) {
    uint pair;
    asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE float2 from_halves(uint pair) {
    float low, high;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(low), "=f"(high) : "r"(pair));
    return (float2)(low, high);
}

INLINE uint to_bf16(float low, float high) {
    uint pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE uint larger_halves(uint a, uint b) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Both are right to about the last two bits.
INLINE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Right to about 11 bits.
INLINE float rough_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// These have no branch, so that the work on several pixels can overlap.
#define IF(text) "{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted " text "; }"

INLINE void store_unit_if(bool wanted, uint to, uint4 v) {
    asm volatile(IF("st.shared.v4.b32 [%1], {%2,%3,%4,%5}") ::"r"((uint)wanted), "r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

INLINE void store_global_if(bool wanted, ulong to, uint4 v) {
    asm volatile(IF("st.global.v4.b32 [%1], {%2,%3,%4,%5}") ::"r"((uint)wanted), "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

INLINE void store_word_if(bool wanted, ulong to, uint word) {
    asm volatile(IF("st.global.b32 [%1], %2") ::"r"((uint)wanted), "l"(to), "r"(word));
}

INLINE void store_pair_if(bool wanted, ulong to, uint low, uint high) {
    asm volatile(IF("st.global.v2.b32 [%1], {%2,%3}") ::"r"((uint)wanted), "l"(to), "r"(low), "r"(high));
}

// 16 bytes; or, unless `real`, zeros, and the address is not used.
INLINE void copy_async_if(bool wanted, uint to, ulong from, bool real) {
    asm volatile("{ .reg .pred zeros; setp.eq.u32 zeros, %3, 0;" IF("cp.async.cg.shared.global [%1], [%2], 16, zeros") "}"
                 ::"r"((uint)wanted), "r"(to), "l"(from), "r"((uint)real));
}

INLINE void copy_async(uint to, ulong from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Up to 16 bytes, then zeros.
INLINE void copy_bytes_async(uint to, ulong from, uint count) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(count) : "memory");
}

INLINE void await_own_copies(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Unlike OpenCL's barrier, this may be reached in different places.
INLINE void sync_threads(void) { asm volatile("bar.sync 0;" ::: "memory"); }
INLINE void sync_consumers(void) { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory"); }

INLINE void sync_producers(void) { asm volatile("bar.sync 2, %0;" ::"n"(PRODUCERS) : "memory"); }

// Some threads signal and go on, and the others wait for them.
#define signal_threads(barrier, count) ({ asm volatile("bar.arrive %0, %1;" ::"n"(barrier), "n"(count) : "memory"); })
#define await_threads(barrier, count) ({ asm volatile("bar.sync %0, %1;" ::"n"(barrier), "n"(count) : "memory"); })

INLINE void arrive_if(bool wanted, uint barrier) {
    asm volatile("{ .reg .b64 state;" IF("mbarrier.arrive.shared.b64 state, [%1]") "}" ::"r"((uint)wanted), "r"(barrier) : "memory");
}

INLINE void prepare_barrier(uint barrier, uint arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void arrive_after_copies(uint barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void await_barrier(uint barrier, uint phase) {
#if WGMMA
    asm volatile("{ .reg .pred over;\nagain: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n@!over bra again; }"
                 ::"r"(barrier), "r"(phase) : "memory");
#else
    asm volatile("{ .reg .pred over;\nagain: mbarrier.test_wait.parity.shared.b64 over, [%0], %1;\n"
                 "@!over nanosleep.u32 20; @!over bra again; }" ::"r"(barrier), "r"(phase) : "memory");
#endif
}

// Counts from 0 to `last`, and starts again.
INLINE uint take_ticket(global uint *counter, uint last) {
    uint ticket;
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(ticket) : "l"((ulong)counter), "r"(last));
    return ticket;
}

INLINE void add_to_count(global uint *counter, uint count) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"((ulong)counter), "r"(count) : "memory");
}

INLINE uint read_count(const global uint *counter) {
    uint count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"((ulong)counter) : "memory");
    return count;
}

// Ends the kernel with an error after several seconds, where a fault would have hung the GPU.
INLINE void await_count(const global uint *counter, uint least) {
    ROLLED for (uint polls = 0; read_count(counter) < least;)
        if (++polls == 1 << 25) asm volatile("trap;");
}

INLINE void add_integer(global long *to, long value) {
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"((ulong)to), "l"(value) : "memory");
}

INLINE void add_double(global double *to, double value) {
    asm volatile("red.relaxed.gpu.global.add.f64 [%0], %1;" ::"l"((ulong)to), "d"(value) : "memory");
}

INLINE uint read_from_host(ulong address) {
    uint word;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
    return word;
}

INLINE void tell_host(ulong address, uint byte) {
    asm volatile("st.release.sys.global.u8 [%0], %1;" ::"l"(address), "r"(byte) : "memory");
}

#if WGMMA
// By the copy engine, for a whole warp. The barrier waits for these bytes too.
INLINE void copy_bulk(uint to, ulong from, uint bytes, uint barrier) {
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.expect_tx.shared.b64 [%3], %2;\n"
                 "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];\n"
                 "bar.warp.sync -1; }"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Orders ordinary uses of local memory before those by the tensor cores and the copy engine.
INLINE void fence_async_proxy(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void begin_products(void) { asm volatile(SM90A "wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products(void) { asm volatile(SM90A "wgmma.commit_group.sync.aligned;" ::: "memory"); }


#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define LIST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define LIST_32 LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LIST_64 LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                        ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// Also keeps the compiler from moving uses of the sums across this point.
INLINE void await_products(float *d) {
    asm volatile(SM90A "wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLL for (int i = 0; i < 4 * MOST_ROWS; i += 16) asm volatile("" : SUMS_16(i)::"memory");
}

#define WGMMA_TEXT(n, types, sums, a_and_b, options) \
    SM90A "wgmma.mma_async.sync.aligned.m64n" n types " {" sums "}, " a_and_b ", 1, 1, 1" options ";"
#define PRODUCT(types, options) \
    if (rows == 4) \
        asm volatile(WGMMA_TEXT("32", types, LIST_16, "%16, %17", options) : SUMS_16(0) : "l"(a), "l"(b)); \
    else if (rows == 8) \
        asm volatile(WGMMA_TEXT("64", types, LIST_32, "%32, %33", options) \
                     : SUMS_16(0), SUMS_16(16) : "l"(a), "l"(b)); \
    else \
        asm volatile(WGMMA_TEXT("128", types, LIST_64, "%64, %65", options) \
                     : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48) : "l"(a), "l"(b))

// d[64 rows of weights][`rows` of 8 pixels] += a * b, from the matrices' descriptors. In fp32 they are tf32 or bf16.
INLINE void product(float *d, ulong a, ulong b, const int rows, const bool tf32) {
    if (HALF) { PRODUCT("k16.f32.f16.f16", ", 0, 0"); }
    else if (tf32) { PRODUCT("k8.f32.tf32.tf32", ""); }
    else { PRODUCT("k16.f32.bf16.bf16", ", 0, 0"); }
}

#else
INLINE void fence_async_proxy(void) {}
INLINE void await_products(float *d) { asm volatile("bar.warp.sync -1;" ::: "memory"); }

INLINE void load_matrices(uint *m, uint address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}

// d[16 rows of weights][8 pixels] += a * b
INLINE void warp_product(float *d, const uint *a, const uint *b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif
