//! A filter as comparisons of 32-bit values, with no protocol left in it.

use std::ops::{Add, BitAnd, BitOr, Not};

/// Each is its BPF opcode.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operator {
    Add = 0x00,
    Subtract = 0x10,
    Multiply = 0x20,
    Divide = 0x30,
    Or = 0x40,
    And = 0x50,
    ShiftLeft = 0x60,
    ShiftRight = 0x70,
    Remainder = 0x90,
    Xor = 0xa0,
}

/// Each is its BPF opcode. All are unsigned.
#[derive(Clone, Copy)]
pub enum Comparison {
    Equal = 0x10,
    Above = 0x20,
    AtLeast = 0x30,
    Unequal = 0x50,
    Below = 0xa0,
    AtMost = 0xb0,
}

/// A field of [`tracer_ebpf::frame::FilterInput`].
#[derive(Clone, Copy)]
pub enum Input {
    Length,
    Ethertype,
    Vlan,
    Outbound,
    Device,
}

#[derive(Clone)]
pub enum Value {
    Number(u32),
    Input(Input),
    /// So many bytes at an offset into the frame. Past its end, the whole filter does not match.
    Load(Box<Self>, u32),
    Binary(Operator, Box<Self>, Box<Self>),
    /// The first if the test holds.
    Choice(Box<Test>, Box<Self>, Box<Self>),
}

#[derive(Clone)]
pub enum Test {
    Compare(Comparison, Value, Value),
    And(Box<Self>, Box<Self>),
    Or(Box<Self>, Box<Self>),
    Not(Box<Self>),
}

impl Comparison {
    pub const fn opposite(self) -> Self {
        match self {
            Self::Equal => Self::Unequal,
            Self::Unequal => Self::Equal,
            Self::Above => Self::AtMost,
            Self::AtMost => Self::Above,
            Self::AtLeast => Self::Below,
            Self::Below => Self::AtLeast,
        }
    }
}

impl Value {
    /// Two numbers become one, where the result is defined.
    pub fn with(self, operator: Operator, right: impl Into<Self>) -> Self {
        let right = right.into();
        let folded = match (&self, &right) {
            (&Self::Number(left), &Self::Number(right)) => match operator {
                Operator::Add => Some(left.wrapping_add(right)),
                Operator::Subtract => Some(left.wrapping_sub(right)),
                Operator::Multiply => Some(left.wrapping_mul(right)),
                Operator::Divide => left.checked_div(right),
                Operator::Remainder => left.checked_rem(right),
                Operator::ShiftLeft => left.checked_shl(right),
                Operator::ShiftRight => left.checked_shr(right),
                Operator::Or => Some(left | right),
                Operator::And => Some(left & right),
                Operator::Xor => Some(left ^ right),
            },
            _ => None,
        };
        folded.map_or_else(|| Self::Binary(operator, self.into(), right.into()), Self::Number)
    }

    /// The bytes that are this far past this offset.
    pub fn load(&self, offset: u32, size: u32) -> Self {
        Self::Load((self.clone() + offset).into(), size)
    }

    pub fn compared(self, comparison: Comparison, number: u32) -> Test {
        Test::Compare(comparison, self, number.into())
    }

    pub fn is(self, number: u32) -> Test {
        self.compared(Comparison::Equal, number)
    }

    pub fn is_any(&self, numbers: &[u32]) -> Test {
        Test::any(numbers.iter().map(|&number| self.clone().is(number)))
    }
}

impl Test {
    pub fn always() -> Self {
        Value::Number(0).is(0)
    }

    pub fn any(tests: impl IntoIterator<Item = Self>) -> Self {
        tests.into_iter().reduce(BitOr::bitor).unwrap_or_else(|| !Self::always())
    }

    pub fn all(tests: impl IntoIterator<Item = Self>) -> Self {
        tests.into_iter().reduce(BitAnd::bitand).unwrap_or_else(Self::always)
    }
}

impl From<u32> for Value {
    fn from(number: u32) -> Self {
        Self::Number(number)
    }
}

impl<T: Into<Self>> Add<T> for Value {
    type Output = Self;

    fn add(self, right: T) -> Self {
        self.with(Operator::Add, right)
    }
}

impl BitAnd<u32> for Value {
    type Output = Self;

    fn bitand(self, mask: u32) -> Self {
        if mask == u32::MAX { self } else { self.with(Operator::And, mask) }
    }
}

impl BitAnd for Test {
    type Output = Self;

    fn bitand(self, right: Self) -> Self {
        Self::And(self.into(), right.into())
    }
}

impl BitOr for Test {
    type Output = Self;

    fn bitor(self, right: Self) -> Self {
        Self::Or(self.into(), right.into())
    }
}

impl Not for Test {
    type Output = Self;

    fn not(self) -> Self {
        Self::Not(self.into())
    }
}
