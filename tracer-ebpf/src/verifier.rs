//! Keeps the verifier from walking the rest of a program again for each value that an earlier branch has left.
//!
//! It takes two paths for one once all that they still use is unknown to it. Its time is most of an agent's start.
#![expect(clippy::inline_always, reason = "a call would hide nothing")]

use core::{mem::transmute_copy, sync::atomic::AtomicUsize};

use bytemuck::NoUninit;

/// The same number, with nothing left that the verifier knows of it.
#[inline(always)]
pub fn forgotten(number: usize) -> usize {
    static ZERO: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: nothing writes it. Volatile, or the compiler would see that too.
    number.wrapping_add(unsafe { ZERO.as_ptr().read_volatile() })
}

/// The same for a flag, a byte or an enum of one byte.
#[inline(always)]
pub fn forgotten_byte<T: NoUninit>(value: T) -> T {
    let byte = forgotten(bytemuck::cast::<T, u8>(value).into()).to_le_bytes()[0];
    // SAFETY: it is the byte that `value` had.
    unsafe { transmute_copy(&byte) }
}
