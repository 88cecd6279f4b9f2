// Changes a loaded stage in place: applies its prologue, and in fp32 splits its values. Padding stays zero.
//
// In fp32 each value x is split into `high`, rounded to tf32, and the rest. A plane takes four regions: `high` of
// its first four channels and of its last four, then for each of those fours x and the rest, in bf16.
// x * w is high * high plus two small products, which bf16 is precise enough for.
#include "nvidia/general/prologue.cl"

#define PASSES_TOGETHER 3

// 16 bytes of a pixel, which `k` transforms if it is `real`.
INLINE void prepare_unit(bool wanted, bool real, uint at, uint4 words, const Coefficients *k, uint region) {
#if HALF
    const float4 low = transformed((float4)(from_halves(words.x), from_halves(words.y)), k[0]);
    const float4 high = transformed((float4)(from_halves(words.z), from_halves(words.w)), k[1]);
    store_unit_if(wanted & real, at, (uint4)(to_halves(low.x, low.y), to_halves(low.z, low.w), to_halves(high.x, high.y), to_halves(high.z, high.w)));
#else
    float4 x = as_float4(words);
    if (k) {
        const float4 changed = transformed(x, k[0]);
        EACH(j, 4) x[j] = real ? changed[j] : 0.0f;
    }
    const uint4 high = (as_uint4(x) + 0x1000) & 0xffffe000;
    const float4 rest = x - as_float4(high);
    store_unit_if(wanted, at, high);
    store_unit_if(wanted, at + 32 * region, (uint4)(to_bf16(x.x, x.y), to_bf16(x.z, x.w), to_bf16(rest.x, rest.y), to_bf16(rest.z, rest.w)));
#endif
}

// What a thread has loaded of a stage.
typedef struct {
    uint at;
    int y, y_end;
    Sharing sharing;
    uint height;  // or 0, if none of it is real
    uint table, quad, region;
    uint full, full_phase;  // the barrier
} Loaded;

INLINE void prepare_units(const Worker *w, Loaded l, const Coefficients *k) {
    int passes = l.sharing.passes;
    ROLLED do {
        uint4 words[PASSES_TOGETHER];
        EACH(i, PASSES_TOGETHER) words[i] = *at_address(l.y + i * l.sharing.y_step < l.y_end ? l.at + i * l.sharing.step : address_of(w->memory));
        EACH(i, PASSES_TOGETHER) {
            prepare_unit(l.y < l.y_end, (uint)l.y < l.height, l.at, words[i], k, l.region);
            l.y += l.sharing.y_step, l.at += l.sharing.step;
        }
    } while ((passes -= PASSES_TOGETHER) > 0);
}

INLINE void prepare_stage(const Worker *w, Loaded l) {
    Coefficients k[1 + HALF];
    EACH(i, 1 + HALF) k[i] = coefficients_at(w, l.table, l.table && l.height ? l.quad + i : 0);
    await_barrier(l.full, l.full_phase);
    if (l.table) prepare_units(w, l, k);
    else if (!HALF) prepare_units(w, l, 0);
    fence_async_proxy();
    arrive_if(true, l.full + READY * MOST_STAGES * sizeof(ulong));
}
