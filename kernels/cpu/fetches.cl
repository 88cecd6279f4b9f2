// Rows of tensors, to be brought into the cache a little at a time while the products keep the processor busy.
// A prefetch may point outside its tensor.
//
// The host defines SLOW_L3 where a core waits long for whatever is not in its own caches. Prefetches then queue up, and
// stall it.
#include "cpu/compiler.cl"

#define MAX_FETCHES 256
#define FETCHED_LINES 8  // at a time

// The row at `end` is empty. `lines` counts the cache lines that it takes to fetch them all, and `keep_pace` spreads
// those evenly over so many `calls`.
typedef struct { const global char *start, *stop; } Fetch;
typedef struct { Fetch *next, *end; long lines, calls, due; Fetch rows[MAX_FETCHES + 1]; } Fetches;

INLINE void clear_fetches(Fetches *list) {
    list->next = list->end = list->rows, list->lines = list->due = 0;
    list->end->start = list->end->stop = 0;
}

// So many rows of a length, which lie `pitch` apart; both in floats. What does not fit in the list is left out.
OUTLINED void add_fetches(Fetches *list, const global float *row, long rows, long length, long pitch) {
    if (length >= pitch) length += (rows - 1) * pitch, rows = 1;
    Fetch *end = list->end;
    rows = MIN(rows, list->rows + MAX_FETCHES - end);
    list->lines += rows * CEIL_DIV(length * sizeof(float), FETCHED_LINES * CACHE_LINE) * FETCHED_LINES;
    ROLLED for (; rows > 0; rows--, row += pitch, end++)
        end->start = (const global char *)row, end->stop = (const global char *)(row + length);
    end->start = end->stop = (const global char *)row;
    list->end = end;
}

// Notes that so many bytes of the next row have been prefetched.
INLINE void advance(Fetches *list, long bytes) {
    Fetch *row = list->next;
    if (row == list->end) return;
    row->start += bytes;
    list->next += row->start >= row->stop;
}

INLINE void keep_pace(Fetches *list) {
    list->due += list->lines;
    ROLLED for (; list->due > 0 && list->next != list->end; list->due -= FETCHED_LINES * list->calls) {
        UNROLL for (int i = 0; i < FETCHED_LINES; i++) PREFETCH_INTO(SLOW_L3 ? 2 : 1, list->next->start + i * CACHE_LINE);
        advance(list, FETCHED_LINES * CACHE_LINE);
    }
}
