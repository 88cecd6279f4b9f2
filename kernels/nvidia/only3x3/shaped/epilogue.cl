// From a consumer's sums to memory: residual, activation, scale and shift, pool or head.

// It goes by the work-item's id, which the compiler does not know to be alike in a warp: the arithmetic
// units for such values are slower.
INLINE Targets SHAPED(targets_of)(const local Layer *layer, const local Job *place, uint tile, uint id) {
    const Grid grid = layer->grid;
    const Job job = *place;
    const bool odd = id & 4;  // the column
    const uint plane = job.first_output / 8 + id % 4, width = grid.rows.width, left = job.left + tile * grid.tile_width;
    const uint2 first = (uint2)(left + id / 4 % 8, id / WARP_GROUP * grid.consumer_rows + id / 32 % 4 * grid.warp_rows);
    Targets t = {.pixels = grid.pixels, .plane = plane, .planes_left = grid.planes - plane,
                 .out = layer->address[OUTPUT], .pooled_out = layer->address[POOLED],
                 .only_relu = HALF && layer->only_relu};
    if (job.line >= 0 && left + grid.tile_width <= width)  // all of the tile is in one image
        EACH_PATCH(i) {
            const uint2 at = first + (uint2)(0, job.line) + OFFSET_OF(i, grid.patch);
            EACH(r, 2) t.pixel[i][r] = (at.y + r * grid.spacing) * width + at.x;
            if (i % 2 == 0 || odd) t.pooled[i / 2] = at.y / 2 * (width / 2) + at.x / 2;
        }
    else
        EACH_PATCH(i) EACH(r, 2) {
            const uint2 at = first + (uint2)(0, job.top) + OFFSET_OF(i, grid.patch);
            const int line = line_at(grid.rows, grid.batch, at.y + r * grid.spacing, grid.rows.height);
            t.pixel[i][r] = pixel_at(line, at.x, width);
            if (r == 0 && (i % 2 == 0 || odd)) t.pooled[i / 2] = pixel_at(line >> 1, at.x / 2, width / 2);
        }
    if (PATCHES == 1 && odd) t.pooled[0] = -1;
    // Now, and not where they are used.
    EACH_PATCH(i) asm volatile("" : "+r"(t.pixel[i][0]), "+r"(t.pixel[i][1]), "+r"(t.pooled[i / 2]));
    return t;
}

INLINE Targets SHAPED(staging_targets)(StagingSteps staging, uint id) {
    const uint column = id / 4 % 8, first = staging.first + id / 32 % 4 * staging.warp + (column | column / 2 << 16);
    Targets t = {.pooled_out = staging.tensors > 1};
    EACH_PATCH(i) EACH(r, 2) t.pixel[i][r] = first + OFFSET_OF(i, staging.patch) + r * staging.row & 0xffff;
    EACH(k, PATCHES / 2) t.pooled[k] = first + OFFSET_OF(2 * k, staging.patch) + column % 2 * staging.patch[0] >> 16;
    return t;
}

// In fp16 only an infinite input makes a sum infinite, and it spoils all of that pixel's. So one of them gives a
// factor that turns them all into NaN, which no ReLU hides.
INLINE void SHAPED(add_bias)(float *sums, const Lanes *bias) {
    EACH_PATCH(i) EACH(r, 2) {
        const float one = HALF ? fma(SUM(i, r, 0, 0), 0.0f, 1.0f) : 1.0f;
        EACH_GROUP(g) EACH(c, 8) SUM(i, r, g, c) = fma(SUM(i, r, g, c), one, bias[g].lane[c]);
    }
}

// Residual, activation, scale and shift.
INLINE void SHAPED(activate)(float *sums, Targets t, const local Layer *layer, const local float4 *parameters,
                             uint lane) {
    const ulong residual = layer->address[RESIDUAL];
    const uint rows = layer->parameter_rows, after = layer->after;
    const float slope = layer->slope;  // an infinity times 0 is NaN, so ReLU hides no overflow
    if (residual)
        EACH_PATCH(i) EACH(r, 2) EACH_GROUP(g) if (REAL(t.pixel[i][r], g)) {
            const Lanes other = {load_pixel(PLACE(residual, t.pixels, t.pixel[i][r], g))};
            EACH(c, 8) SUM(i, r, g, c) += other.lane[c];
        }
    EACH(s, SUMS) sums[s] = max_or_nan(sums[s], sums[s] * slope);
    if (after)
        EACH_GROUP(g) {
            const Lanes scale = parameter(parameters, rows, g, 1, lane);
            const Lanes shift = parameter(parameters, rows, g, 2, lane);
            EACH_PATCH(i) EACH(r, 2) EACH(c, 8) SUM(i, r, g, c) = SUM(i, r, g, c) * scale.lane[c] + shift.lane[c];
        }
}

// The output is planes of single floats.
INLINE void SHAPED(store_heads)(const float *sums, Targets t, const local float4 *parameters, uint rows, uint heads,
                                uint lane) {
    ROLLED for (uint head = 0; head < heads; head++) {
        const float bias = ((const local float *)parameters)[(rows - 1) * 32 + head];
        float total[PATCHES][2];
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
                         ::"r"(lane & 2 ? -1 : at), "l"(t.out + 4 * ((ulong)head * t.pixels + (uint)at)),
                           "f"(mine + bias));
        }
    }
}

INLINE void SHAPED(store_tile)(const float *sums, Targets t, uint staging, uint lane, const bool relu,
                               const bool to_staging) {
    enum { TILE = 128 * PATCHES };  // pixels
    uint words[PATCHES][OUTPUTS / 32][2][WORDS];
    EACH_GROUP(g) EACH_PATCH(i) EACH(r, 2) {
        uint *w = words[i][g][r];
        if (relu) encode_relu(w, PLANE_OF(i, r, g));
        else encode(w, PLANE_OF(i, r, g));
        if (to_staging) put_in_staging(staging, TILE, lane % 4 + 4 * g, t.pixel[i][r], w);
        else store_pixel_if(REAL(t.pixel[i][r], g), PLACE(t.out, t.pixels, t.pixel[i][r], g), w);
    }
    if (t.pooled_out)
        EACH_GROUP(g) EACH(k, (PATCHES + 1) / 2) {
            uint best[WORDS];
            EACH(j, WORDS) {
                const int other = (2 * k + 1) % PATCHES;
                const uint first = larger_word(words[2 * k][g][0][j], words[2 * k][g][1][j]);
                const uint second = larger_word(words[other][g][0][j], words[other][g][1][j]);
                best[j] = larger_word(lane & 4 ? second : first, swap_lanes(lane & 4 ? first : second, 4));
            }
            if (to_staging)
                put_in_staging(staging + 16 * STAGING_POOLED, TILE / 4, lane % 4 + 4 * g, t.pooled[k], best);
            else store_pixel_if(REAL(t.pooled[k], g), PLACE(t.pooled_out, t.pixels / 4, t.pooled[k], g), best);
        }
}

INLINE void SHAPED(finish_tile)(float *sums, Targets t, const local Layer *layer, const local float4 *parameters,
                                uint lane) {
    if (t.only_relu) return SHAPED(store_tile)(sums, t, 0, lane, true, false);
    const uint heads = layer->heads, rows = layer->parameter_rows;
    SHAPED(activate)(sums, t, layer, parameters, lane);
    if (heads) SHAPED(store_heads)(sums, t, parameters, rows, heads, lane);
    else SHAPED(store_tile)(sums, t, 0, lane, false, false);
}
