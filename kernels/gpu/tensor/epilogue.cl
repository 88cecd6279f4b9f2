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

// With no branch, so that the work on several pixels can overlap.
INLINE void store_pixel_if(bool wanted, ulong address, const uint *words) {
    EACH(j, WORDS / 4)
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2,%3,%4,%5}; }"
                     ::"r"((uint)wanted), "l"(address + 16 * j), "r"(words[4 * j]), "r"(words[4 * j + 1]),
                       "r"(words[4 * j + 2]), "r"(words[4 * j + 3]));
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

// Where this lane's sums go.
typedef struct {
    int pixel[MAX_PATCHES][2], pooled[MAX_PATCHES];  // -1 for nowhere
    ulong out, pooled_out;
    uint pixels;       // of a plane
    uint plane;        // this lane's first
    int planes_left;   // from there on
    bool only_relu;
} Targets;

// It goes by the work-item's id, which the compiler does not know to be alike in a warp: the arithmetic
// units for such values are slower.
INLINE Targets targets_of(const local Layer *layer, const Job *job, uint tile, const int patches) {
    const Grid grid = layer->grid;
    const uint id = get_local_id(0), plane = job->first_output / 8 + id % 4;
    const uint2 first = (uint2)(job->left + tile * (layer->source[0].steps.pitch - 2) + id / 4 % 8,
                                job->top + id / TEAM * grid.team_rows + id / 32 % 4 * 2 * grid.spacing);
    Targets t = {.out = layer->address[OUTPUT], .pooled_out = layer->address[POOLED], .pixels = grid.pixels,
                 .plane = plane, .planes_left = grid.planes - plane, .only_relu = HALF && grid.only_relu};
    EACH_PATCH(i) EACH(r, 2) {
        const uint2 at = first + OFFSET_OF(i, grid.patch);
        const int line = line_at(grid.rows, grid.batch, at.y + r * grid.spacing);
        t.pixel[i][r] = pixel_at(line, at.x, grid.rows.width);
        if (r == 0) t.pooled[i] = pixel_at(id & 4 ? -1 : line >> 1, at.x / 2, grid.rows.width / 2);
        asm volatile("" : "+r"(t.pixel[i][r]), "+r"(t.pooled[i]));  // now, not where they are used
    }
    return t;
}

#define REAL(pixel, g) ((pixel) >= 0 && 4 * (g) < t.planes_left)
INLINE ulong place_in(ulong tensor, uint pixels, uint plane, int pixel) {
    ulong place = tensor + (ulong)plane * pixels * PIXEL_BYTES;
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(place) : "r"(pixel), "n"(PIXEL_BYTES));
    return place;
}
#define PLACE(tensor, pixels, pixel, g) place_in(tensor, pixels, t.plane + 4 * (g), pixel)

// Residual, activation, scale and shift.
INLINE void activate(float *sums, Targets t, const local Layer *layer, const local float4 *parameters, uint lane,
                     const int patches, const int outputs) {
    const ulong residual = layer->address[RESIDUAL];
    const uint rows = layer->parameter_rows, after = layer->after;
    const float slope = layer->slope;  // an infinity times 0 is NaN, so ReLU hides no overflow
    if (RARELY(residual))
        EACH_PATCH(i) EACH(r, 2) EACH_GROUP(g) if (REAL(t.pixel[i][r], g)) {
            const Lanes other = {load_pixel(PLACE(residual, t.pixels, t.pixel[i][r], g))};
            EACH(c, 8) SUM(i, r, g, c) += other.lane[c];
        }
    EACH(s, MAX_SUMS) if (s < patches * outputs / 2) sums[s] = max_or_nan(sums[s], sums[s] * slope);
    if (RARELY(after))
        EACH_GROUP(g) {
            const Lanes scale = parameter(parameters, rows, g, 1, lane), shift = parameter(parameters, rows, g, 2, lane);
            EACH_PATCH(i) EACH(r, 2) EACH(c, 8) SUM(i, r, g, c) = SUM(i, r, g, c) * scale.lane[c] + shift.lane[c];
        }
}

// The output is planes of single floats.
INLINE void store_heads(const float *sums, Targets t, const local float4 *parameters, uint rows, uint heads,
                        uint lane, const int patches, const int outputs) {
    ROLLED for (uint head = 0; head < heads; head++) {
        const float bias = ((const local float *)parameters)[(rows - 1) * 32 + head];
        float total[MAX_PATCHES][2];
        EACH_PATCH(i) EACH(r, 2) total[i][r] = 0.0f;
        EACH_GROUP(g) {
            const Lanes weight = parameter(parameters, rows, g, rows - 1 - heads + head, lane);
            EACH_PATCH(i) EACH(r, 2) EACH(c, 8) total[i][r] += SUM(i, r, g, c) * weight.lane[c];
        }
        EACH_PATCH(i) {  // even lanes end with the upper row's total, odd lanes with the lower's
            const bool odd = lane % 2;
            float mine = odd ? total[i][1] : total[i][0];
            mine += as_float(swap_lanes(as_uint(odd ? total[i][0] : total[i][1]), 1));
            mine += as_float(swap_lanes(as_uint(mine), 2));
            const int at = odd ? t.pixel[i][1] : t.pixel[i][0];
            asm volatile("{ .reg .pred p; setp.ge.s32 p, %0, 0; @p st.global.f32 [%1], %2; }"
                         ::"r"(lane & 2 ? -1 : at), "l"(t.out + 4 * ((ulong)head * t.pixels + (uint)at)), "f"(mine + bias));
        }
    }
}

// ReLU on two halves at once. An infinity times 0 is NaN here too.
INLINE uint relu_pair(uint word) {
    asm("fma.rn.relu.f16x2 %0, %0, %1, %0;" : "+r"(word) : "r"(0));
    return word;
}

INLINE void store_tile(const float *sums, Targets t, const bool relu, const int patches, const int outputs) {
    uint words[MAX_PATCHES][4][2][WORDS];
    EACH_GROUP(g) EACH_PATCH(i) EACH(r, 2) {
        encode(words[i][g][r], PLANE_OF(i, r, g));
        if (relu) EACH(j, WORDS) words[i][g][r][j] = relu_pair(words[i][g][r][j]);
        store_pixel_if(REAL(t.pixel[i][r], g), PLACE(t.out, t.pixels, t.pixel[i][r], g), words[i][g][r]);
    }
    if (t.pooled_out)
        EACH_GROUP(g) EACH_PATCH(i) {
            uint best[WORDS];
            EACH(j, WORDS) {
                best[j] = larger_word(words[i][g][0][j], words[i][g][1][j]);
                best[j] = larger_word(best[j], swap_lanes(best[j], 4));
            }
            store_pixel_if(REAL(t.pooled[i], g), PLACE(t.pooled_out, t.pixels / 4, t.pooled[i], g), best);
        }
}

INLINE void finish_tile(float *sums, Targets t, const local Layer *layer, const local float4 *parameters, uint lane,
                        const int patches, const int outputs) {
    if (t.only_relu) return store_tile(sums, t, true, patches, outputs);
    const uint heads = outputs <= 64 ? layer->heads : 0, rows = layer->parameter_rows;
    activate(sums, t, layer, parameters, lane, patches, outputs);
    if (heads) store_heads(sums, t, parameters, rows, heads, lane, patches, outputs);
    else store_tile(sums, t, false, patches, outputs);
}
