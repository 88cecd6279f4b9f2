// The binary ops, in the order of Binary.kind on the host.
#include "common.cl"

enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM };

INLINE vec combined(vec a, vec b, int kind) {
    switch (kind) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case MAXIMUM: return larger(a, b);
    default: return -larger(-a, -b);
    }
}
