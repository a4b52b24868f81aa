/* WordPiece, Unigram and BPE on one word. Each breaks ties as `tokenizers` does. */
#include "tokenizer.h"

/* WordPiece: the longest piece at each place. A word that is too long, or has no such spelling, is unknown. */

static size_t count_characters(Text word) {
    size_t count = 0;
    for (const uint8_t *at = word.start; at < word.end; at++) count += !is_continuation(*at);
    return count;
}

static Status run_wordpiece(Job *job, Text word) {
    if (count_characters(word) > job->rules->longest_word) return emit(job, job->rules->unknown_id);
    size_t before = job->ids.size;
    for (uint32_t root = PIECES; word.start < word.end; root = CONTINUATIONS) {
        Match match = longest_match(job->trie, root, word);
        if (match.id == NONE) {
            job->ids.size = before;
            return emit(job, job->rules->unknown_id);
        }
        TRY(emit(job, match.id));
        word.start = match.end;
    }
    return OK;
}

/* Unigram: the segmentation with the best sum of scores. */

/* The best way to a place in the word, by its last piece. `size` is 0 until one is found. */
typedef struct {
    double score;
    uint32_t id, size;
} Path;

/* Of equal paths the first stays, which is the one with the longest last piece. */
INLINE void offer(Path *path, double score, uint32_t id, size_t size) {
    if (path->size == 0 || score > path->score) *path = (Path){score, id, (uint32_t)size};
}

/* A large trie lies outside the processor's caches, and each step of a walk waits for the one before. So the walks
 * from this many places take their first steps side by side, and their waits overlap. */
#define WALKS 16
#define FIRST_STEPS 16

/* `edges` are the steps taken so far. The walk has `ended` if the trie has no further one. */
typedef struct {
    const Pair *edges[FIRST_STEPS];
    uint32_t count;
    bool ended;
} Walk;

/* Walk `i` starts at characters[i]. There are `count` characters, and so many walks, up to WALKS. */
static void start_walks(const Job *job, const Character *characters, size_t count, Walk *walks) {
    size_t going[WALKS], going_count = count < WALKS ? count : WALKS;
    for (size_t i = 0; i < going_count; i++) {
        going[i] = i;
        walks[i].count = 0;
        prefetch_pair(job->trie, PIECES, characters[i].code);
    }
    for (size_t step = 0; step < FIRST_STEPS && going_count > 0; step++) {
        size_t still_going = 0;
        for (size_t i = 0; i < going_count; i++) {
            size_t place = going[i] + step;
            Walk *walk = &walks[going[i]];
            uint32_t node = step ? walk->edges[step - 1]->value : PIECES;
            const Pair *edge = find_pair(job->trie, node, characters[place].code);
            walk->ended = !edge || place + 1 == count;
            if (!edge) continue;
            walk->edges[walk->count++] = edge;
            if (edge->id < job->token_count) __builtin_prefetch(&job->tokens[edge->id]);
            if (walk->ended) continue;
            prefetch_pair(job->trie, edge->value, characters[place + 1].code);
            going[still_going++] = going[i];
        }
        going_count = still_going;
    }
}

/* `paths[0]` is the place where `rest` and the walk start. Its first character always gets a path, so all do. */
static Status extend_paths(Job *job, Path *paths, Text rest, const Walk *walk) {
    uint32_t node = PIECES, first_size = decode(rest.start, rest.end).size;
    bool is_known = false;
    for (size_t size = 0, step = 0; size < size_of(rest) && (step < walk->count || !walk->ended); step++) {
        Character character = decode(rest.start + size, rest.end);
        const Pair *edge = step < walk->count ? walk->edges[step] : find_pair(job->trie, node, character.code);
        if (!edge) break;
        size += character.size;
        node = edge->value;
        if (edge->id == NONE) continue;
        if (edge->id >= job->token_count) return DAMAGED;
        offer(&paths[size], paths[0].score + job->tokens[edge->id].score, edge->id, size);
        is_known |= size == first_size;
    }
    /* The last row of `tokens` is no token, and holds the score of an unknown character. */
    double penalty = job->tokens[job->token_count].score;
    if (!is_known) offer(&paths[first_size], paths[0].score + penalty, job->rules->unknown_id, first_size);
    return OK;
}

/* No first step reaches the last of WALKS + FIRST_STEPS characters, so `count` ends a walk only with the word. */
static Status find_paths(Job *job, Path *paths, Text rest) {
    while (rest.start < rest.end) {
        Character characters[WALKS + FIRST_STEPS];
        Walk walks[WALKS];
        size_t count = 0;
        for (const uint8_t *at = rest.start; at < rest.end && count < WALKS + FIRST_STEPS; count++) {
            characters[count] = decode(at, rest.end);
            at += characters[count].size;
        }
        start_walks(job, characters, count, walks);
        for (size_t i = 0; i < count && i < WALKS; i++) {
            TRY(extend_paths(job, paths, rest, &walks[i]));
            paths += characters[i].size;
            rest.start += characters[i].size;
        }
    }
    return OK;
}

static void reverse_ids(Vector *vector, size_t from) {
    uint32_t *ids = (uint32_t *)vector->data;
    for (size_t left = from / sizeof *ids, right = vector->size / sizeof *ids; left + 1 < right; left++, right--) {
        uint32_t id = ids[left];
        ids[left] = ids[right - 1];
        ids[right - 1] = id;
    }
}

static Status run_unigram(Job *job, Text word) {
    size_t size = size_of(word), before = job->ids.size;
    TRY(reserve(&job->nodes, (size + 1) * sizeof(Path)));
    Path *paths = memset(job->nodes.data, 0, (size + 1) * sizeof(Path));
    TRY(find_paths(job, paths, word));

    uint32_t following = NONE;
    for (size_t place = size; place > 0; place -= paths[place].size) {
        uint32_t id = paths[place].id;
        if (paths[place].size == 0) return DAMAGED;
        /* Unknown characters in a row are one token. */
        if (id != job->rules->unknown_id || following != id) TRY(emit(job, id));
        following = id;
    }
    reverse_ids(&job->ids, before);
    return OK;
}

/* BPE: apply the merge of the lowest rank, leftmost first, until none is left. */

/* A list, linked by index, with NONE at its ends. `rank` is that of the merge with the next symbol, or NONE. */
typedef struct {
    uint32_t id, previous, next, rank;
} Symbol;

/* A binary heap of rank << 32 | index, so that a long word takes n log n steps. */
static Status push_merge(Vector *heap, uint64_t merge) {
    TRY(reserve(heap, sizeof merge));
    uint64_t *merges = (uint64_t *)heap->data;
    size_t place = heap->size / sizeof merge;
    for (; place > 0 && merges[(place - 1) / 2] > merge; place = (place - 1) / 2)
        merges[place] = merges[(place - 1) / 2];
    merges[place] = merge;
    heap->size += sizeof merge;
    return OK;
}

static uint64_t pop_merge(Vector *heap) {
    uint64_t *merges = (uint64_t *)heap->data;
    heap->size -= sizeof *merges;
    size_t count = heap->size / sizeof *merges, place = 0;
    uint64_t first = merges[0], last = merges[count];
    for (size_t child = 1; child < count; place = child, child = 2 * child + 1) {
        child += child + 1 < count && merges[child + 1] < merges[child];
        if (merges[child] >= last) break;
        merges[place] = merges[child];
    }
    merges[place] = last;
    return first;
}

INLINE Status add_symbol(Job *job, uint32_t id) {
    uint32_t index = (uint32_t)(job->nodes.size / sizeof(Symbol));
    Symbol symbol = {id, index - 1, index + 1, NONE}; /* Before index 0 comes NONE. */
    return append(&job->nodes, &symbol, sizeof symbol);
}

/* A symbol for each character that is a piece, and for each byte of the others. A byte with no token is dropped. */
static Status spell_symbols(Job *job, Text word) {
    while (word.start < word.end) {
        Character character = decode(word.start, word.end);
        if (character.code == NOT_UTF8) return REFUSED;
        const Pair *edge = job->rules->splitter == BYTE_LEVEL ? NULL : find_pair(job->trie, PIECES, character.code);
        if (edge && edge->id != NONE) {
            TRY(add_symbol(job, edge->id));
        } else {
            for (uint32_t i = 0; i < character.size; i++) {
                uint32_t id = job->rules->byte_ids[word.start[i]];
                if (id != NONE) TRY(add_symbol(job, id));
            }
        }
        word.start += character.size;
    }
    return OK;
}

INLINE const Pair *find_merge(const Job *job, const Symbol *symbols, uint32_t index) {
    uint32_t next = symbols[index].next;
    return next == NONE ? NULL : find_pair(job->merges, symbols[index].id, symbols[next].id);
}

static Status queue_merge(Job *job, Symbol *symbols, uint32_t index) {
    const Pair *merge = find_merge(job, symbols, index);
    symbols[index].rank = merge ? merge->value : NONE;
    return symbols[index].rank == NONE ? OK : push_merge(&job->heap, (uint64_t)merge->value << 32 | index);
}

static Status apply_merge(Job *job, Symbol *symbols, uint32_t index) {
    const Pair *merge = find_merge(job, symbols, index);
    if (!merge) return DAMAGED;
    Symbol *left = &symbols[index], *right = &symbols[left->next];
    left->id = merge->id;
    left->next = right->next;
    right->rank = NONE;
    if (left->next != NONE) symbols[left->next].previous = index;
    if (left->previous != NONE) TRY(queue_merge(job, symbols, left->previous));
    return queue_merge(job, symbols, index);
}

/* Most words have so few symbols that looking at all of them for each merge is quicker than a heap. */
#define FEW_SYMBOLS 48

void fill_merge_filter(Memory *memory, Pairs merges) {
    for (const Pair *merge = merges.slots; merge < merges.slots + merges.count; merge++) {
        size_t bit = hash_pair(merge->left, merge->right) % FILTER_BITS;
        memory->merge_filter[bit / 8] |= (uint8_t)(1 << bit % 8);
    }
}

/* The merge of two ids as rank << 32 | id, or all ones. The filter fits the processor's cache, unlike the table. */
INLINE uint64_t merge_of(const Job *job, uint32_t left, uint32_t right) {
    size_t bit = hash_pair(left, right) % FILTER_BITS;
    if (!(job->memory->merge_filter[bit / 8] >> bit % 8 & 1)) return UINT64_MAX;
    const Pair *merge = find_pair(job->merges, left, right);
    return merge ? (uint64_t)merge->value << 32 | merge->id : UINT64_MAX;
}

/* merges[i] joins symbol i and its next. It is all ones for the last symbol, and for those that are gone. */
static Status merge_few(Job *job, Symbol *symbols, uint32_t count) {
    uint64_t merges[FEW_SYMBOLS];
    for (uint32_t i = 0; i + 1 < count; i++) merges[i] = merge_of(job, symbols[i].id, symbols[i + 1].id);
    merges[count - 1] = UINT64_MAX;
    for (;;) {
        uint64_t least = UINT64_MAX;
        for (uint32_t i = 0; i < count; i++) {
            uint64_t ranked = (merges[i] >> 32 << 32) | i;
            least = ranked < least ? ranked : least;
        }
        if (least >> 32 == NONE) return OK;
        uint32_t index = (uint32_t)least;
        Symbol *left = &symbols[index];
        left->id = (uint32_t)merges[index];
        merges[index] = merges[left->next] = UINT64_MAX;
        left->next = symbols[left->next].next;
        if (left->next != NONE) {
            symbols[left->next].previous = index;
            merges[index] = merge_of(job, left->id, symbols[left->next].id);
        }
        if (left->previous != NONE) merges[left->previous] = merge_of(job, symbols[left->previous].id, left->id);
    }
}

static Status merge_many(Job *job, Symbol *symbols, uint32_t count) {
    for (uint32_t index = 0; index < count; index++) TRY(queue_merge(job, symbols, index));
    while (job->heap.size > 0) {
        uint64_t merge = pop_merge(&job->heap);
        /* An entry whose symbols have changed since has another rank. */
        if (symbols[(uint32_t)merge].rank == merge >> 32) TRY(apply_merge(job, symbols, (uint32_t)merge));
    }
    return OK;
}

static Status run_bpe(Job *job, Text word) {
    TRY(spell_symbols(job, word));
    Symbol *symbols = (Symbol *)job->nodes.data;
    uint32_t count = (uint32_t)(job->nodes.size / sizeof(Symbol));
    if (count == 0) return OK;
    symbols[count - 1].next = NONE;
    TRY(count <= FEW_SYMBOLS ? merge_few(job, symbols, count) : merge_many(job, symbols, count));
    for (uint32_t index = 0; index != NONE; index = symbols[index].next) TRY(emit(job, symbols[index].id));
    return OK;
}

Status run_model(Job *job, Text word) {
    if (size_of(word) >= NONE) return REFUSED; /* Places in a word have 32 bits. */
    job->nodes.size = job->heap.size = 0;
    switch (job->rules->model) {
        case BPE: return run_bpe(job, word);
        case WORDPIECE: return run_wordpiece(job, word);
        case UNIGRAM: return run_unigram(job, word);
        default: return DAMAGED;
    }
}
