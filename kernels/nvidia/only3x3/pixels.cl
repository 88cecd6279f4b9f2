// The work of layers/import.cl, for 8-bit pixels of up to 4 channels, by one warp of each work-group.
//
// The pixels can be in pinned host memory that the host is still filling. Then the first layers run while
// the rest of the image is copied. A warp takes tasks from an atomic counter: a segment of a few rows.
#include "nvidia/only3x3/load.cl"
#include "nvidia/only3x3/values.cl"

#define ROWS_PER_COUNTER 8
#define STREAM_HEADER 4096  // before streamed pixels; its first word says how many bytes have arrived

typedef struct {
    int height, width, top, left;  // of the pixels, and the padding before them
    Shape to;
    uint segments, segment_width;  // in a row
    uint task_rows;                // a power of two; each has an equal share of IMPORT_BYTES
    uint rows;                     // of the batch, rounded up to whole counters; 0 if there is nothing to import
    uint first_counter;
    float scale[4], shift[4];
} Pixels;

// A counter that gives each of `count` tasks to one work-group, then one past the end to every work-group.
// It wraps after two runs, so `count + groups` or more means an odd run.
INLINE uint take_ticket(global uint *counter, uint count) {
    uint ticket;
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(ticket) : "l"((ulong)counter), "r"(2 * (count + (uint)get_num_groups(0)) - 1) : "memory");
    return ticket;
}

INLINE void count_finished(global uint *counter, uint count) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"((ulong)counter), "r"(count) : "memory");
}

INLINE void await_count(const global uint *counter, uint expected) {
    for (uint seen = 0; seen != expected;)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"((ulong)counter) : "memory");
}

// The host answers reads of one address one at a time, so a single warp asks, and tells the others.
INLINE void relay_arrivals(ulong stream, uint total, global uint *state, uint set) {
    state[ARRIVED + 1 - set] = 0;
    for (uint told = 0, arrived; told < total; told = arrived) {
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(arrived) : "l"(stream) : "memory");
        if (arrived != told)
            asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"((ulong)(state + ARRIVED + set)), "r"(arrived)
                         : "memory");
    }
}

// The bytes of the pixels that a segment of a row of the batch needs. Reflected or not, its columns lie within
// its length of its first one.
typedef struct { uint line, start, stop; } Span;

INLINE Span span_of(Pixels p, uint row, int left, int count) {
    const uint image = row / p.to.height, channels = p.to.channels;
    const uint line = (image * p.height + mirror(row - image * p.to.height - p.top, p.height, 0)) * p.width;
    const int first = mirror(left - p.left, p.width, 0);
    const bool reflected = left < p.left || left + count > p.left + p.width;
    const Span span = {line * channels, (line + max(first - (reflected ? count : 0), 0)) * channels & ~15u,
                       (line + min(first + count, p.width)) * channels};
    return span;
}

INLINE void import_pixel(Pixels p, const local uchar *from, ulong to) {
    Lanes value = {(vec)0.0f};
    EACH(c, 4) if (c < p.to.channels) value.lane[c] = from[c] * p.scale[c] + p.shift[c];
    uint words[WORDS];
    encode(words, value.all);
    store_pixel_if(true, to, words);
}

// The first task is to relay.
INLINE void import_pixels(local Shared *shared, Pixels p, ulong pixels, ulong stream, global uint *state, uint lane) {
    const uint tasks = 1 + p.rows / p.task_rows * p.segments, per_run = tasks + get_num_groups(0);
    const uint channels = p.to.channels, total = p.to.batch * p.height * p.width * channels;
    const uint share = IMPORT_BYTES / p.task_rows;
    uint arrived = stream ? 0 : total;
    if (stream) pixels = stream + STREAM_HEADER;
    ROLLED for (;;) {
        const uint ticket = from_lane(lane ? 0 : take_ticket(state + PIXEL_TICKET, tasks), 0);
        const uint set = ticket >= per_run, task = ticket - set * per_run;
        if (task >= tasks) return;
        if (task == 0 && stream && lane == 0) relay_arrivals(stream, total, state, set);
        if (task == 0) continue;
        const uint top = (task - 1) / p.segments * p.task_rows;
        const int left = (task - 1) % p.segments * p.segment_width;
        const int count = min((int)p.segment_width, p.to.width - left);
        const int rows = min((int)p.task_rows, p.to.batch * p.to.height - (int)top);
        const Span span = span_of(p, top + min((int)lane, rows - 1), left, count);  // lane n has row n's
        ROLLED for (int row = 0; row < rows; row++) {
            const uint start = from_lane(span.start, row), stop = from_lane(span.stop, row);
            while (arrived < stop)
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrived)
                             : "l"((ulong)(state + ARRIVED + set)) : "memory");
            ROLLED for (uint at = start + 16 * lane; at < stop; at += 16 * 32)
                copy_async(ADDRESS(shared->imported) + row * share + at - start, pixels + at, min(total - at, 16u));
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        sync_warp();
        ROLLED for (int row = 0; row < rows; row++) {
            const local uchar *line = (local uchar *)shared->imported + row * share
                + (int)from_lane(span.line - span.start, row);
            const ulong out = shared->layers[0].address[FIRST_SOURCE]
                + (ulong)((top + row) * p.to.width + left) * PIXEL_BYTES;
            if (p.width == p.to.width)
                _Pragma("unroll 4") for (int i = lane; i < count; i += 32)
                    import_pixel(p, line + (left + i) * channels, out + i * PIXEL_BYTES);
            else
                ROLLED for (int i = lane; i < count; i += 32)
                    import_pixel(p, line + mirror(left + i - p.left, p.width, 0) * channels, out + i * PIXEL_BYTES);
        }
        sync_warp();
        const uint counter = p.first_counter + top / ROWS_PER_COUNTER * 2 + set;
        if (lane == 0) state[counter ^ 1] = 0, count_finished(state + counter, p.task_rows);
    }
}
