/* Memory that lasts as long as one replay, and lists that grow in it. */

#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t Int;

typedef union Piece {
    union Piece *earlier;
    Int alignment;
} Piece;

typedef struct {
    Piece *latest;
    jmp_buf exhausted;
} Arena;

/* Zeroed. Jumps to `exhausted` if the host has no more. */
static void *take(Arena *arena, size_t bytes) {
    Piece *piece = calloc(1, sizeof(Piece) + bytes);
    if (!piece) longjmp(arena->exhausted, 1);
    piece->earlier = arena->latest;
    arena->latest = piece;
    return piece + 1;
}

static void give_back(Arena *arena) {
    while (arena->latest) {
        Piece *piece = arena->latest;
        arena->latest = piece->earlier;
        free(piece);
    }
}

typedef struct {
    void **items;
    Int count, room;
} List;

/* Items beyond `count` that were never set are NULL. */
static void reserve(Arena *arena, List *list, Int count) {
    if (count <= list->room) return;
    void **items = take(arena, 2 * count * sizeof(void *));
    if (list->room) memcpy(items, list->items, list->room * sizeof(void *));
    list->items = items;
    list->room = 2 * count;
}

static void insert_at(Arena *arena, List *list, Int index, void *item) {
    reserve(arena, list, list->count + 1);
    memmove(list->items + index + 1, list->items + index, (list->count++ - index) * sizeof(void *));
    list->items[index] = item;
}

static void append(Arena *arena, List *list, void *item) { insert_at(arena, list, list->count, item); }

static void *remove_at(List *list, Int index) {
    void *item = list->items[index];
    memmove(list->items + index, list->items + index + 1, (--list->count - index) * sizeof(void *));
    return item;
}

/* The item at `index` of a list that is used as a table, made on first use. */
static void *entry(Arena *arena, List *table, Int index, size_t bytes) {
    if (index >= table->count) {
        reserve(arena, table, index + 1);
        while (table->count <= index) table->items[table->count++] = take(arena, bytes);
    }
    return table->items[index];
}
