// Split-K: where several jobs share a tile, all but the last store their partial sums, and the last adds them in
// a fixed order, so that results repeat. Each word of these partials is its own signal: it gives up its lowest bit
// for a mark that is 1 in even runs and 0 in odd ones.

// True for the last job.
INLINE bool SHAPED(gather_splits)(float *sums, uint splits, const local Job *job, global uint *state, uint warp,
                                  uint lane) {
    enum { QUADS = SUMS / 4, TOGETHER = !WGMMA ? 4 : SUMS < 64 ? 16 : 8 };  // loads in flight
    enum { STEP = MAX(TOGETHER, QUADS) };
    const uint total = (splits - 1) * QUADS, mark = ~job->counter & 1;
    global uint4 *partials = (global uint4 *)(state + job->partials) + warp * total * 32 + lane;
    if (job->split < splits - 1) {
        EACH(q, QUADS) {
            const float *s = sums + 4 * q;
            const uint4 w = as_uint4((float4)(s[0], s[1], s[2], s[3])) & ~1u | mark;
            asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};"
                         ::"l"((ulong)(partials + (job->split * QUADS + q) * 32)),
                           "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w)
                         : "memory");
        }
        return false;
    }
    // Reading a line that is still on its way delays it. So first a lane for each split asks for its last word.
    for (uint last = lane < splits - 1 ? ~mark : mark; any_lane((last ^ mark) & 1);)
        if ((last ^ mark) & 1)
            asm volatile("atom.relaxed.gpu.global.or.b32 %0, [%1], 0;"
                         : "=r"(last) : "l"((ulong)(partials - lane + (lane + 1) * QUADS * 32 - 1)) : "memory");
    ROLLED for (uint first = 0; first < total; first += STEP, partials += 32 * STEP)
        UNROLL for (int part = 0; part < QUADS; part += TOGETHER) {
            uint w[TOGETHER][4], stale;
            ROLLED do {
                EACH(q, TOGETHER) {
                    EACH(j, 4) w[q][j] = mark;
                    if (first + (part + q) / QUADS * QUADS < total)
                        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                                     : "=r"(w[q][0]), "=r"(w[q][1]), "=r"(w[q][2]), "=r"(w[q][3])
                                     : "l"((ulong)(partials + (part + q) * 32)) : "memory");
                }
                stale = 0;
                EACH(q, TOGETHER) EACH(j, 4) stale |= w[q][j] ^ mark;
            } while (any_lane(stale & 1));
            EACH(q, TOGETHER) EACH(j, 4) sums[4 * ((part + q) % QUADS) + j] += as_float(w[q][j] & ~1u);
        }
    return true;
}
