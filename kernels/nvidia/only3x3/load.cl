// Fills the ring. A stage is [plane][halo row][halo column] of 16 bytes, then the weights. Eight neighbouring
// pixels are then the 128 bytes that the tensor cores take as an 8x8 matrix, and a tap is only an offset.
//
// fp16: two planes of 8 channels, copied as they are.
// fp32: each value x is split into `high`, rounded to tf32, and the rest. Four planes hold 8 channels: x and
// the rest in bf16, then `high`. x * w is high * high plus two small products, which bf16 is precise enough for.
//
// An upsampled source is doubled along its rows only; down the columns, the weights do it.
#include "nvidia/only3x3/signals.cl"

#define HALO_SHARE 5  // pixels of the largest halo for each loader

// Writes 16 bytes: `count` that it copies, then zeros.
INLINE void copy_async(uint to, ulong from, uint count) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(count) : "memory");
}

INLINE void arrive_after_copies(local ulong *barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(ADDRESS(barrier)) : "memory");
}

// Whether weights are the first to leave the L2 cache.
INLINE ulong cache_policy(bool evict_first) {
    ulong first = 0, normal = 0;
#if WGMMA
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0; createpolicy.fractional.L2::evict_normal.b64 %1, 1.0;"
        : "=l"(first), "=l"(normal));
#endif
    return evict_first ? first : normal;
}

// One warp's copy of weights, which `barrier` will wait for. With `last` the warp also arrives there.
INLINE void copy_block(uint to, const global uint4 *from, uint bytes, ulong policy, local ulong *barrier, uint lane,
                       const bool last) {
#if WGMMA
#define BULK_COPY(expect) \
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; @p " expect " [%3], %2;\n" \
                 "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint" \
                 " [%0], [%1], %2, [%3], %4; }" \
                 ::"r"(to), "l"((ulong)from), "r"(bytes), "r"(ADDRESS(barrier)), "l"(policy) : "memory")
    if (last) BULK_COPY("mbarrier.arrive.expect_tx.shared.b64 _,");
    else BULK_COPY("mbarrier.expect_tx.shared.b64");
#else
    for (uint i = lane; i < bytes / 16; i += 32) copy_async(to + 16 * i, (ulong)(from + i), 16);
    if (last) arrive_after_copies(barrier);
#endif
}
#define WEIGHT_ARRIVALS (WGMMA ? 1 : 32)

// One warp. Weights depend on no earlier layer, so they are on their way while the job waits for its inputs.
INLINE void load_weights(local Shared *shared, const global uint4 *weights, uint lane) {
    Ring ring = {0, 0, 0, RING_BYTES, 0};
    Job job;
    ROLLED for (uint n = 0; next_job(shared, n, &job); n++) {
        const local Layer *layer = shared->layers + job.layer;
        const uint steps = job.tiles * job.steps, first_step = ring.step, rows = layer->parameter_rows;
        const uint first_group = job.first_output * layer->columns / 8;
        const ulong policy = cache_policy(layer->evict_first);
        const uint late_step = first_step + steps - min(steps, layer->lead);
        ROLLED for (uint part = 0; part < 2 * job.tiles; part++) {
            const local ConvInput *source = layer->source + part % 2;
            const uint2 chunks = chunks_of(&job, layer, part % 2);
            const uint bytes = stage_bytes(layer, part % 2), halo = 16 * source->start[0].weights;
            const uint group = source->steps.group, stride = layer->groups * group;
            const global uint4 *from = weights + source->weights + first_group * group + chunks.x * stride;
            ROLLED for (uint chunk = chunks.x; chunk < chunks.y; chunk++, ring.step++, from += stride) {
                const uint stage = claim_stage(shared, &ring, bytes, lane);
                local ulong *full = shared->full + ring.step % SLOTS;
                if (ring.step == first_step)
                    copy_block(ADDRESS(shared->parameters[n % QUEUE]),
                               weights + layer->parameters + job.first_output / 4 * rows,
                               4 * rows * layer->outputs, policy, full, lane, false);
                copy_block(stage + halo, from, bytes - halo, policy, full, lane, true);
                WARP_ARRIVES(shared->loading_last, n, lane | ring.step ^ late_step);
            }
        }
    }
}

// A loader's pixels of a halo. Each address is in the first plane.
typedef struct {
    ulong address[HALO_SHARE];
    bool real[HALO_SHARE];  // and not padding
} Share;

#if HALF
INLINE void copy_pixel(uint to, ulong from, bool real) {
    asm volatile("{ .reg .pred zeros; setp.eq.u32 zeros, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, zeros; }"
                 ::"r"(to), "l"(from), "r"((uint)real) : "memory");
}

// This loop can be what limits small tiles, so it ends early. As in FlashAttention 3, the barrier alone orders
// these copies before the tensor cores' reads.
INLINE void load_chunk(uint to, uint halo_pixels, const Share *share, ulong plane_bytes, uint chunk, uint planes,
                       uint loader, local ulong *full) {
    const bool pair = 2 * chunk + 1 < planes;
    EACH(i, HALO_SHARE) {
        if (i >= 2 && i * LOADERS >= halo_pixels) break;
        const ulong first = share->address[i] + 2 * chunk * plane_bytes;
        if (loader + i * LOADERS < halo_pixels) {
            copy_pixel(to + 16 * LOADERS * i, first, share->real[i]);
            copy_pixel(to + 16 * LOADERS * i + 16 * halo_pixels, first + plane_bytes, share->real[i] & pair);
        }
    }
    arrive_after_copies(full);
}
#else
INLINE uint to_bf16_pair(float low, float high) {
    uint pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE uint4 to_bf16(float8 x) {
    return (uint4)(to_bf16_pair(x.s0, x.s1), to_bf16_pair(x.s2, x.s3), to_bf16_pair(x.s4, x.s5),
                   to_bf16_pair(x.s6, x.s7));
}

INLINE void load_chunk(uint to, uint halo_pixels, const Share *share, ulong plane_bytes, uint chunk, uint planes,
                       uint loader, local ulong *full) {
    float8 x[HALO_SHARE];
    EACH(i, HALO_SHARE) {
        const ulong at = share->address[i] + chunk * plane_bytes;
        x[i] = 0.0f;
        if (share->real[i]) x[i] = (float8)(load_fresh(at), load_fresh(at + 16));
    }
    UNROLL for (int i = 0; i < HALO_SHARE; i++, to += 16 * LOADERS)
        if (loader + i * LOADERS < halo_pixels) {
            const uint8 high = (as_uint8(x[i]) + 0x1000) & 0xffffe000;
            store_local(to, to_bf16(x[i]));
            store_local(to + 16 * halo_pixels, to_bf16(x[i] - as_float8(high)));
            store_local(to + 32 * halo_pixels, high.lo);
            store_local(to + 48 * halo_pixels, high.hi);
        }
    fence_for_tensor_cores();
    arrive(ADDRESS(full), 0);
}
#endif

INLINE void load_halos(local Shared *shared, uint loader) {
    Ring ring = {0};
    Job job;
    ROLLED for (uint n = 0; next_job(shared, n, &job); n++) {
        const local Layer *layer = shared->layers + job.layer;
        const uint first_step = ring.step;
        ROLLED for (uint part = 0; part < 2 * job.tiles; part++) {
            if (job.first_steps == (part % 2 ? job.steps : 0)) continue;
            const uint2 chunks = chunks_of(&job, layer, part % 2);
            const ConvInput source = layer->source[part % 2];
            const Order order = source.order;
            const uint pitch = source.steps.pitch, halo_pixels = source.steps.plane, batch = layer->grid.batch;
            const uint left = job.left + part / 2 * (pitch - 2);
            const ulong plane_bytes = (ulong)order.pixels * PIXEL_BYTES;
            const ulong from = layer->address[FIRST_SOURCE + part % 2];
            const uint strip_bits = 31 - clz(order.pitch);
            const uint strip_gap = STAGING && order.strip ? order.strip - order.pitch : 0;
            Share share;
            EACH(i, HALO_SHARE) {
                const uint at = loader + i * LOADERS, row = at * layer->per_pitch >> 16;
                const uint x = left + at - row * pitch - 1 >> source.upsampled;
                const int line = line_at(source.rows, batch, (job.top >> source.upsampled) + row - 1, order.period);
                const uint pixel = line * order.pitch + x + (x >> strip_bits) * strip_gap;
                share.real[i] = (at < halo_pixels) & (line >= 0) & (x < source.rows.width);
                share.address[i] = from + (ulong)(share.real[i] ? pixel : 0) * PIXEL_BYTES;
            }
            if (ring.step == first_step) AWAIT(shared->ready, n);
            uint chunk = chunks.x;
            ROLLED do {
                const uint stage = ADDRESS(shared->ring) + next_stage(&ring, source.start[0].bytes);
                AWAIT(shared->claimed, ring.step);
                load_chunk(stage + 16 * loader, halo_pixels, &share, plane_bytes, chunk, source.planes, loader,
                           shared->full + ring.step % SLOTS);
                ring.step++;
            } while (++chunk < chunks.y);
        }
    }
}
