// From a team's sums to memory: the sum over splits, residual, activation, scale and shift, pool or head.
#include "gpu/tensor/operands.cl"

#define EACH_PATCH(i) UNROLL for (int i = 0; i < MAX_PATCHES; i++) if (i < patches)
#define EACH_GROUP(g) UNROLL for (int g = 0; g < 4; g++) if (g < outputs / 32)
#define EACH(i, n) UNROLL for (int i = 0; i < (n); i++)
#define PLANE_OF(i, r, g) \
    (float8)(SUM(i, r, g, 0), SUM(i, r, g, 1), SUM(i, r, g, 2), SUM(i, r, g, 3), \
             SUM(i, r, g, 4), SUM(i, r, g, 5), SUM(i, r, g, 6), SUM(i, r, g, 7))
#define PIXEL_BYTES (HALF ? 16 : 32)

// One row of the job's parameters, for this lane's plane in a group of 32 outputs.
INLINE Lanes parameter(const local float4 *parameters, uint rows, int group, uint row, uint lane) {
    const local float4 *at = parameters + (group * rows + row) * 8 + lane % 4 * 2;
    const Lanes values = {(float8)(at[0], at[1])};
    return values;
}

INLINE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// A pixel of a plane as it is stored, and the larger of two such words.
#if HALF
#define WORDS 4
INLINE void encode(uint *words, float8 plane) {
    const Lanes v = {plane};
    EACH(j, 4) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(words[j]) : "f"(v.lane[2 * j]), "f"(v.lane[2 * j + 1]));
}
INLINE uint larger_word(uint a, uint b) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
INLINE float2 decode_pair(float word) {
    float low, high;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(low), "=f"(high) : "r"(as_uint(word)));
    return (float2)(low, high);
}
INLINE float8 load_pixel(ulong address) {
    const float4 words = load_fresh(address);
    return (float8)(decode_pair(words.x), decode_pair(words.y), decode_pair(words.z), decode_pair(words.w));
}
#else
#define WORDS 8
INLINE void encode(uint *words, float8 plane) {
    const Lanes v = {plane};
    EACH(j, 8) words[j] = as_uint(v.lane[j]);
}
INLINE uint larger_word(uint a, uint b) { return as_uint(max_or_nan(as_float(a), as_float(b))); }
INLINE float8 load_pixel(ulong address) { return (float8)(load_fresh(address), load_fresh(address + 16)); }
#endif

INLINE void store_pixel(ulong address, const uint *words) {
    EACH(j, WORDS / 4)
        ((global uint4 *)address)[j] = (uint4)(words[4 * j], words[4 * j + 1], words[4 * j + 2], words[4 * j + 3]);
}

// Where several jobs share a tile, all but the last park their sums, and the last adds them in a fixed order,
// so that results repeat. True for that last one. A parked word is its own signal: it gives up its lowest bit
// for a mark that is 1 in even runs and 0 in odd ones.
INLINE bool gather_splits(float *sums, uint splits, const Job *job, global uint *state, uint warp, uint lane,
                          const int count) {
    const uint quads = count / 4, total = (splits - 1) * quads, mark = ~job->counter & 1;
    global uint4 *parked = (global uint4 *)(state + job->parked) + warp * total * 32 + lane;
    if (job->split < splits - 1) {
        EACH(q, 16) if (q < quads) {
            const float *s = sums + 4 * q;
            const uint4 w = as_uint4((float4)(s[0], s[1], s[2], s[3])) & ~1u | mark;
            asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};"
                         ::"l"((ulong)(parked + (job->split * quads + q) * 32)), "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w)
                         : "memory");
        }
        return false;
    }
    // Reading a line that is still on its way delays it. So first a lane for each split asks for its last word.
    for (uint last = lane < splits - 1 ? ~mark : mark; any_lane((last ^ mark) & 1);)
        if ((last ^ mark) & 1)
            asm volatile("atom.relaxed.gpu.global.or.b32 %0, [%1], 0;"
                         : "=r"(last) : "l"((ulong)(parked - lane + (lane + 1) * quads * 32 - 1)) : "memory");
    const int together = !WGMMA ? 4 : count < 64 ? 16 : 8;  // loads in flight
    const uint step = max((uint)together, quads);
    ROLLED for (uint first = 0; first < total; first += step, parked += 32 * step)
        UNROLL for (int part = 0; part < 16; part += 4) if (part < quads && part % together == 0) {
            uint w[16][4], stale;
            ROLLED do {
                EACH(q, 16) if (q < together) {
                    EACH(j, 4) w[q][j] = mark;
                    if (first + (part + q) / quads * quads < total)
                        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                                     : "=r"(w[q][0]), "=r"(w[q][1]), "=r"(w[q][2]), "=r"(w[q][3])
                                     : "l"((ulong)(parked + (part + q) * 32)) : "memory");
                }
                stale = 0;
                EACH(q, 16) if (q < together) EACH(j, 4) stale |= w[q][j] ^ mark;
            } while (any_lane(stale & 1));
            EACH(q, 16) if (q < together) EACH(j, 4) sums[4 * ((part + q) % quads) + j] += as_float(w[q][j] & ~1u);
        }
    return true;
}

// What the epilogue needs of the layer. It is read in one go: the products keep local memory busy.
typedef struct {
    ulong residual, out, pooled;
    Rows rows;
    Patches patches;
    uint top, spacing, batch, planes, parameter_rows, after, heads, per_half_period;
    float slope;
} Output;

INLINE Output output_of(const local Layer *layer, const Job *job, uint warp) {
    const uint spacing = 1 + layer->interleaved;
    const Output o = {
        layer->address[RESIDUAL], layer->address[OUTPUT], layer->address[POOLED],
        layer->rows,
        patches_of(layer, spacing),
        job->top + team_offset(layer, warp / 4) + warp % 4 * 2 * spacing,
        spacing, layer->batch, layer->planes, layer->parameter_rows, layer->after, layer->heads, layer->per_half_period,
        layer->slope,
    };
    return o;
}

INLINE void finish_tile(float *sums, Output o, const local float4 *parameters, uint left, uint first_output,
                        uint lane, const int patches, const int outputs) {
    const Rows rows = o.rows;
    const uint plane = first_output / 8 + lane % 4, planes = o.planes, parameter_rows = o.parameter_rows;
    const ulong plane_bytes = (ulong)(o.batch * rows.height * rows.width) * PIXEL_BYTES;
    uint2 origin[MAX_PATCHES];
    int pixel[MAX_PATCHES][2];
    EACH_PATCH(i) {
        origin[i] = (uint2)(left + lane / 4, o.top) + OFFSET_OF(i, o.patches.step);
        EACH(r, 2) pixel[i][r] = pixel_at(rows, o.batch, origin[i].y + r * o.spacing, origin[i].x);
    }
#define REAL(i, r, g) (pixel[i][r] >= 0 && plane + 4 * (g) < planes)
#define PLACE(which, i, r, g) (which + (plane + 4 * (g)) * plane_bytes + (ulong)(uint)pixel[i][r] * PIXEL_BYTES)

    const ulong residual = o.residual, out = o.out, pooled = o.pooled;
    if (residual)
        EACH_PATCH(i) EACH(r, 2) EACH_GROUP(g) if (REAL(i, r, g)) {
            const Lanes other = {load_pixel(PLACE(residual, i, r, g))};
            EACH(c, 8) SUM(i, r, g, c) += other.lane[c];
        }
    const float slope = o.slope;  // an infinity times 0 is NaN, so ReLU hides no overflow
    EACH(s, MAX_SUMS) if (s < patches * outputs / 2) sums[s] = max_or_nan(sums[s], sums[s] * slope);
    if (o.after)
        EACH_GROUP(g) {
            const Lanes scale = parameter(parameters, parameter_rows, g, 1, lane);
            const Lanes shift = parameter(parameters, parameter_rows, g, 2, lane);
            EACH_PATCH(i) EACH(r, 2) EACH(c, 8) SUM(i, r, g, c) = SUM(i, r, g, c) * scale.lane[c] + shift.lane[c];
        }

    const uint heads = outputs <= 64 ? o.heads : 0;
    ROLLED for (uint head = 0; head < heads; head++) {  // the output is planes of single floats
        const float bias = ((const local float *)parameters)[(parameter_rows - 1) * 32 + head];
        float total[MAX_PATCHES][2];
        EACH_PATCH(i) EACH(r, 2) total[i][r] = 0.0f;
        EACH_GROUP(g) {
            const Lanes weight = parameter(parameters, parameter_rows, g, parameter_rows - 1 - heads + head, lane);
            EACH_PATCH(i) EACH(r, 2) EACH(c, 8) total[i][r] += SUM(i, r, g, c) * weight.lane[c];
        }
        EACH_PATCH(i) {  // even lanes end with the upper row's total, odd lanes with the lower's
            const bool odd = lane % 2;
            float mine = odd ? total[i][1] : total[i][0];
            mine += as_float(swap_lanes(as_uint(odd ? total[i][0] : total[i][1]), 1));
            mine += as_float(swap_lanes(as_uint(mine), 2));
            const int at = odd ? pixel[i][1] : pixel[i][0];
            if (at >= 0 && lane % 4 < 2) ((global float *)out)[head * (plane_bytes / PIXEL_BYTES) + at] = mine + bias;
        }
    }
    if (heads) return;

    const Rows halved = {rows.height / 2, rows.width / 2, rows.period / 2, o.per_half_period};
    uint words[MAX_PATCHES][4][2][WORDS];
    EACH_PATCH(i) EACH_GROUP(g) EACH(r, 2) {
        encode(words[i][g][r], PLANE_OF(i, r, g));
        if (REAL(i, r, g)) store_pixel(PLACE(out, i, r, g), words[i][g][r]);
    }
    if (pooled)
        EACH_PATCH(i) {
            const int at = lane & 4 ? -1 : pixel_at(halved, o.batch, origin[i].y / 2, origin[i].x / 2);
            EACH_GROUP(g) {
                uint best[WORDS];
                EACH(j, WORDS) {
                    best[j] = larger_word(words[i][g][0][j], words[i][g][1][j]);
                    best[j] = larger_word(best[j], swap_lanes(best[j], 4));
                }
                if (at >= 0 && plane + 4 * g < planes)
                    store_pixel(pooled + (plane + 4 * g) * (plane_bytes / 4) + (ulong)(uint)at * PIXEL_BYTES, best);
            }
        }
}
