"""How the programs of a cluster combine their carries, through each other's shared memory.

A program stores each 32-bit word of its carry in a *mailbox* of every program, together with a
count of the exchanges so far. A reader spins until it sees that count. So no fence is needed, which
would wait for all earlier stores to reach memory. Mailboxes take turns in pairs: nobody can be two
exchanges ahead, as it needs everyone's words to finish one.

Triton cannot name shared memory, so this is in assembly.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda import ptx
from steelkit._backends.cuda.portable.folds.carries import from_bits, to_bits

_MARK, _MAILBOXES = ptx.CLUSTER_WITH_MAILBOXES, ptx.MAILBOXES


@triton.jit
def open_mailboxes(SIZE: tl.constexpr, WORDS: tl.constexpr):
    """For carries of so many words in all. There must be a thread for each mailbox."""
    tl.inline_asm_elementwise(_open(SIZE, 2 * WORDS * SIZE), "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def combine_across(carry, turn, SIZE: tl.constexpr, FIRST: tl.constexpr, FOLD: tl.constexpr):
    """The carry's words are numbered from FIRST. All programs get the same bits."""
    count, words = turn.to(tl.int32) + 1, _words_of(carry)
    for each in tl.static_range(len(words)):
        arguments = [words[each], count, (2 * (FIRST + each) + count % 2) * SIZE]
        tl.inline_asm_elementwise(_post(SIZE), "=r,r,r,r,~{memory}", arguments, tl.int32, False, 1)
    total = _received(carry, count, 0, SIZE, FIRST)
    for sender in tl.static_range(1, SIZE):
        total = FOLD.combine(*total, *_received(carry, count, sender, SIZE, FIRST))
    return total


@triton.jit
def _words_of(carry):
    words = ()
    for part in tl.static_range(len(carry)):
        bits = to_bits(carry[part])
        words = words + (bits.to(tl.uint32),)
        if bits.dtype == tl.uint64:
            words = words + ((bits >> 32).to(tl.uint32),)
    return words


@triton.jit
def _received(like, count, SENDER: tl.constexpr, SIZE: tl.constexpr, FIRST: tl.constexpr):
    carry, box = (), (2 * FIRST + count % 2) * SIZE + SENDER
    for part in tl.static_range(len(like)):
        bits = _wait_for(box, count)
        box += 2 * SIZE
        if like[part].dtype.primitive_bitwidth == 64:
            carry = carry + (
                from_bits(_wait_for(box, count).to(tl.uint64) << 32 | bits, like[part].dtype),
            )
            box += 2 * SIZE
        else:
            carry = carry + (from_bits(bits, like[part].dtype),)
    return carry


@triton.jit
def _wait_for(box, count):
    return tl.inline_asm_elementwise(_spin(), "=r,r,r,~{memory}", [box, count], tl.uint32, False, 1)


@triton.constexpr_function
def _open(size, boxes):
    return f"""{{
        .reg .pred is_used;
        .reg .u32 thread, address;
        mov.u32 thread, %tid.x;
        mov.u32 address, {_MAILBOXES};
        mad.lo.u32 address, thread, 8, address;
        setp.lt.u32 is_used, thread, {boxes};
        @is_used st.shared.u64 [address], 0;
        barrier.cluster.arrive;
        barrier.cluster.wait;
        mov.u32 $0, 0; {_MARK} {size} {boxes}
    }}"""


@triton.constexpr_function
def _post(size):
    """Thread t writes to program t."""
    return f"""{{
        .reg .pred sends;
        .reg .u32 thread, box, address;
        .reg .b64 letter;
        mov.u32 thread, %tid.x;
        mov.u32 box, %cluster_ctarank;
        add.u32 box, box, $3;
        mov.u32 address, {_MAILBOXES};
        mad.lo.u32 address, box, 8, address;
        mov.b64 letter, {{$1, $2}};
        setp.lt.u32 sends, thread, {size};
        @sends mapa.shared::cluster.u32 address, address, thread;
        @sends st.relaxed.cluster.shared::cluster.b64 [address], letter;
        mov.u32 $0, 0;
    }}"""


@triton.constexpr_function
def _spin():
    return f"""{{
        .reg .pred is_old;
        .reg .u32 address, word, seen;
        .reg .b64 letter;
        mov.u32 address, {_MAILBOXES};
        mad.lo.u32 address, $1, 8, address;
    again:
        ld.relaxed.cluster.shared::cta.b64 letter, [address];
        mov.b64 {{word, seen}}, letter;
        setp.ne.u32 is_old, seen, $2;
        @is_old bra again;
        mov.u32 $0, word;
    }}"""
