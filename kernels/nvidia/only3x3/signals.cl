// How the warps of a work-group signal to each other: mbarriers, a queue of jobs, and a ring of stages.
#include "nvidia/only3x3/records.cl"

// The OpenCL compiler targets sm_90, but wgmma and setmaxnreg need sm_90a. They are emitted as PTX
// comments; the host uncomments them, changes the target, and builds the result as a binary.
#define SM90A "//sm_90a "

#define WARP_GROUP 128  // work-items. Two warp groups, the consumers, multiply.
#define LOADERS 128
#define QUEUE 4   // jobs that a work-group holds
#define SLOTS 16  // stages that the ring holds at most

// The epilogue staging buffer: a tile of 32 KB and its pool, each in up to 8 planes. Two spare pixels between
// planes spread them over the banks.
#define STAGING (WGMMA && HALF)
#define STAGING_POOLED (2048 + 8 * 2)
#define STAGING_PIXELS (STAGING_POOLED + 512 + 8 * 2)

typedef struct {
    uint4 ring[RING_BYTES / 16];
    uint4 staging[STAGING ? STAGING_PIXELS : 1];
    float4 parameters[QUEUE][PARAMETER_BYTES / 16];
    uint4 imported[IMPORT_BYTES / 16];
    Job jobs[QUEUE];
    TileDescriptor tile_descs[QUEUE][2];
    Layer layers[MAX_LAYERS];
    ulong claimed[SLOTS], full[SLOTS], empty[SLOTS];  // a stage has room; it is loaded; it has been multiplied
    // A job is in the queue; its inputs exist; it is nearly loaded; it is stored; others have been told so.
    ulong posted[QUEUE], ready[QUEUE], loading_last[QUEUE], done[QUEUE], published[QUEUE];
    ulong staging_full[1], staging_empty[1];  // the staging buffer holds a tile; it may take another
    ulong ending[1];  // the work-group has reached the last layer
} Shared;

#define ADDRESS(pointer) ((uint)(size_t)(pointer))
// The nth use of a cyclic array of barriers.
#define ARRIVE(barriers, n) WARP_ARRIVES(barriers, n, 0)
#define WARP_ARRIVES(barriers, n, lane) arrive(ADDRESS((barriers) + (n) % (sizeof(barriers) / 8)), lane)
#define AWAIT(barriers, n) await(ADDRESS((barriers) + (n) % (sizeof(barriers) / 8)), (n) / (sizeof(barriers) / 8) % 2)

INLINE void prepare(local ulong *barrier, uint arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(ADDRESS(barrier)), "r"(arrivals) : "memory");
}

// Lane 0 does. A branch here could cost the loops around it their uniform registers.
INLINE void arrive(uint barrier, uint lane) {
    asm volatile("{ .reg .b64 state; .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 state, [%0]; }"
                 ::"r"(barrier), "r"(lane) : "memory");
}

#if WGMMA
#define POLL "mbarrier.try_wait.parity.shared.b64"
#define BACK_OFF ""
#else
#define POLL "mbarrier.test_wait.parity.shared.b64"
#define BACK_OFF "@!over nanosleep.u32 20;\n"
#endif

INLINE void await(uint barrier, uint lap) {
    asm volatile("{ .reg .pred over;\nagain: " POLL " over, [%0], %1;\n" BACK_OFF "@!over bra again; }"
                 ::"r"(barrier), "r"(lap) : "memory");
}

INLINE bool is_over(uint barrier, uint lap) {
    uint over;
    asm volatile("{ .reg .pred over; " POLL " over, [%1], %2;\n" BACK_OFF "selp.u32 %0, 1, 0, over; }"
                 : "=r"(over) : "r"(barrier), "r"(lap) : "memory");
    return over;
}

// As `await`, but ends the kernel with an error after several seconds, where a fault would have hung the GPU.
INLINE void await_or_trap(uint barrier, uint lap) {
    asm volatile("{ .reg .pred over, late; .reg .u64 limit, now;\n"
                 "mov.u64 limit, %%clock64; add.u64 limit, limit, 0x400000000;\n"
                 "again: " POLL " over, [%0], %1;\n" BACK_OFF
                 "mov.u64 now, %%clock64; setp.gt.and.u64 late, now, limit, !over; @late trap;\n"
                 "@!over bra again; }" ::"r"(barrier), "r"(lap) : "memory");
}

INLINE void sync_warp(void) { asm volatile("bar.warp.sync -1;" ::: "memory"); }

// From lane 0, this also tells the compiler that the value is the same in the whole warp.
INLINE uint from_lane(uint value, uint lane) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane));
    return value;
}

// The same value, which the compiler must now keep: it would read an id afresh, behind a tile's stores.
INLINE uint kept(uint value) { return from_lane(value, value % 32); }

// A loop that the whole warp leaves together lets the compiler keep using its uniform registers.
INLINE bool any_lane(bool condition) {
    uint result;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.any.pred p, p, -1; selp.u32 %0, 1, 0, p; }"
                 : "=r"(result) : "r"((uint)condition));
    return result;
}

INLINE uint swap_lanes(uint value, uint mask) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(mask));
    return value;
}

// Orders ordinary writes to local memory before the tensor cores' reads.
INLINE void fence_for_tensor_cores(void) {
#if WGMMA
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Reads what another work-group wrote: from the L2 cache, past this multiprocessor's own.
INLINE float4 load_fresh(ulong address) {
    float x, y, z, w;
    asm volatile("ld.global.cg.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "l"(address)
                 : "memory");
    return (float4)(x, y, z, w);
}

INLINE void store_local(uint to, uint4 v) {
    asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// A stage is one chunk's halo and weights. Stages differ in size from layer to layer, so each warp follows
// the same rule to find the next: straight after the last, or at the start if it would not fit there.
typedef struct {
    uint step, end;
    uint oldest, room, cost;  // for loading: the first stage not seen freed; free bytes; lane n has slot n's bytes
} Ring;

INLINE uint next_stage(Ring *ring, uint bytes) {
    const uint start = ring->end + bytes > RING_BYTES ? 0 : ring->end;
    ring->end = start + bytes;
    return start;
}

// The next stage's address, once the stages that lay there have been multiplied.
INLINE uint claim_stage(local Shared *shared, Ring *ring, uint bytes, uint lane) {
    const uint end = ring->end, start = next_stage(ring, bytes), cost = bytes + (start == end ? 0 : RING_BYTES - end);
    for (; ring->room < cost || ring->step - ring->oldest == SLOTS; ring->oldest++) {
        ring->room += from_lane(ring->cost, ring->oldest % SLOTS);
        AWAIT(shared->empty, ring->oldest);
    }
    ring->room -= cost;
    WARP_ARRIVES(shared->claimed, ring->step, lane);
    if (lane == ring->step % SLOTS) ring->cost = cost;
    return ADDRESS(shared->ring) + start;
}

// Waits for the work-group's nth job. False if there are no more.
INLINE bool next_job(local Shared *shared, uint n, Job *job) {
    AWAIT(shared->posted, n);
    *job = shared->jobs[n % QUEUE];
    return job->layer >= 0;
}
