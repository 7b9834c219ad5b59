//! From tests to eBPF: the body of a function that gets the frame in r1 and a [`FilterInput`] in r2, and
//! leaves 1 in r0 for a match.

use std::mem::offset_of;

use anyhow::{Result, ensure};
use tracer_ebpf::frame::{FILTER_INSTRUCTIONS, FILTER_REACH, FilterInput, UNKNOWN};

use super::expression::{Comparison, Input, Operator, Test, Value};

const RESULT: u8 = 0;
const FRAME: u8 = 1;
const INPUT: u8 = 2;
const RIGHT: u8 = 3;
const CAPTURED: u8 = 4;
const STACK: u8 = 10;

const ALU32: u8 = 0x04;
const ALU64: u8 = 0x07;
const JUMP: u8 = 0x05;
const JUMP32: u8 = 0x06;
const MOVE: u8 = 0xb0;
const FROM_REGISTER: u8 = 0x08;
const TO_BIG_ENDIAN: u8 = 0xdc;
const LOAD_WORD: u8 = 0x61;
const LOAD_DOUBLE: u8 = 0x79;
const STORE_DOUBLE: u8 = 0x7b;

/// The programs' own stack leaves room for this many values.
const MAX_PENDING: i16 = 12;

#[derive(Clone, Copy)]
struct Label(usize);

const NO_MATCH: Label = Label(0);

#[derive(Clone, Copy)]
enum Operand {
    Number(u32),
    Register(u8),
}

struct Assembler {
    code: Vec<u64>,
    /// Where each label is, and the jumps that lead there.
    labels: Vec<(usize, Vec<usize>)>,
    pending: i16,
}

pub fn of(test: &Test) -> Result<Vec<u64>> {
    let mut assembler = Assembler { code: Vec::new(), labels: vec![(0, Vec::new())], pending: 0 };
    let end = assembler.label();
    assembler.branch(test, false, NO_MATCH)?;
    assembler.apply(ALU32 | MOVE, RESULT, Operand::Number(1));
    assembler.jump(JUMP, 0, Operand::Number(0), end);
    assembler.place(NO_MATCH);
    assembler.apply(ALU32 | MOVE, RESULT, Operand::Number(0));
    assembler.place(end);
    assembler.require_room()?;
    let Assembler { mut code, labels, .. } = assembler;
    for (target, jumps) in labels {
        for jump in jumps {
            code[jump] |= ((target - jump - 1) as u64) << 16;
        }
    }
    Ok(code)
}

/// Exactly as long as the function that it replaces. The verifier refuses instructions that no jump could
/// reach, and removes those that a jump always skips.
pub fn padded(code: &[u64]) -> Option<Vec<u8>> {
    let skipped = FILTER_INSTRUCTIONS.checked_sub(code.len() + 2)?;
    let clear = instruction(ALU64 | MOVE, RESULT, 0, 0, 0);
    let skip = instruction(JUMP | Comparison::Equal as u8, RESULT, 0, i16::try_from(skipped).ok()?, 0);
    let all =
        [clear, skip].into_iter().chain(std::iter::repeat_n(clear, skipped)).chain(code.iter().copied());
    Some(all.flat_map(u64::to_le_bytes).collect())
}

/// What [`padded`] replaces.
pub fn placeholder() -> Vec<u8> {
    let each = instruction(ALU64 | MOVE, RESULT, 0, 0, tracer_ebpf::frame::PLACEHOLDER.cast_unsigned());
    each.to_le_bytes().repeat(FILTER_INSTRUCTIONS)
}

fn instruction(opcode: u8, destination: u8, source: u8, offset: i16, number: u32) -> u64 {
    u64::from(opcode)
        | u64::from(source << 4 | destination) << 8
        | u64::from(offset.cast_unsigned()) << 16
        | u64::from(number) << 32
}

impl Assembler {
    fn require_room(&self) -> Result<()> {
        ensure!(
            self.code.len() + 2 < FILTER_INSTRUCTIONS,
            "it takes more than the limit of {FILTER_INSTRUCTIONS} instructions"
        );
        Ok(())
    }

    fn label(&mut self) -> Label {
        self.labels.push((0, Vec::new()));
        Label(self.labels.len() - 1)
    }

    fn place(&mut self, label: Label) {
        self.labels[label.0].0 = self.code.len();
    }

    fn apply(&mut self, opcode: u8, register: u8, operand: Operand) {
        self.code.push(match operand {
            Operand::Number(number) => instruction(opcode, register, 0, 0, number),
            Operand::Register(source) => instruction(opcode | FROM_REGISTER, register, source, 0, 0),
        });
    }

    fn jump(&mut self, opcode: u8, register: u8, operand: Operand, to: Label) {
        self.labels[to.0].1.push(self.code.len());
        self.apply(opcode, register, operand);
    }

    fn no_match_if(&mut self, register: u8, comparison: Comparison, operand: Operand) {
        self.jump(JUMP32 | comparison as u8, register, operand, NO_MATCH);
    }

    /// Jumps if the test comes out as `when`.
    fn branch(&mut self, test: &Test, when: bool, to: Label) -> Result<()> {
        match (test, when) {
            (Test::Not(inner), _) => self.branch(inner, !when, to),
            (Test::And(left, right), false) | (Test::Or(left, right), true) => {
                self.branch(left, when, to)?;
                self.branch(right, when, to)
            }
            (Test::And(left, right) | Test::Or(left, right), _) => {
                let decided = self.label();
                self.branch(left, !when, decided)?;
                self.branch(right, when, to).map(|()| self.place(decided))
            }
            (Test::Compare(comparison, left, right), _) => {
                let (right, comparison) =
                    (self.operands(left, right)?, if when { *comparison } else { comparison.opposite() });
                self.jump(JUMP32 | comparison as u8, RESULT, right, to);
                Ok(())
            }
        }
    }

    /// Leaves the left one in r0.
    fn operands(&mut self, left: &Value, right: &Value) -> Result<Operand> {
        self.value(left)?;
        if let Value::Number(number) = right {
            return Ok(Operand::Number(*number));
        }
        self.pending += 1;
        ensure!(self.pending <= MAX_PENDING, "its arithmetic is nested more than {MAX_PENDING} deep");
        self.code.push(instruction(STORE_DOUBLE, STACK, RESULT, -8 * self.pending, 0));
        self.value(right)?;
        self.apply(ALU64 | MOVE, RIGHT, Operand::Register(RESULT));
        self.code.push(instruction(LOAD_DOUBLE, RESULT, STACK, -8 * self.pending, 0));
        self.pending -= 1;
        Ok(Operand::Register(RIGHT))
    }

    /// Leaves it in r0.
    fn value(&mut self, value: &Value) -> Result<()> {
        self.require_room()?;
        match value {
            Value::Number(number) => self.apply(ALU32 | MOVE, RESULT, Operand::Number(*number)),
            Value::Input(input) => {
                self.input(
                    RESULT,
                    match input {
                        Input::Length => offset_of!(FilterInput, length),
                        Input::Ethertype => offset_of!(FilterInput, ethertype),
                        Input::Vlan => offset_of!(FilterInput, vlan),
                        Input::Outbound => offset_of!(FilterInput, outbound),
                        Input::Device => offset_of!(FilterInput, ifindex),
                    },
                )?;
                if matches!(input, Input::Vlan | Input::Outbound | Input::Device) {
                    self.no_match_if(RESULT, Comparison::Equal, Operand::Number(UNKNOWN));
                }
            }
            Value::Load(offset, size) => self.load(offset, *size)?,
            Value::Binary(operator, left, right) => {
                let right = self.operands(left, right)?;
                if matches!((operator, right), (Operator::Divide | Operator::Remainder, Operand::Register(_)))
                {
                    self.no_match_if(RIGHT, Comparison::Equal, Operand::Number(0));
                }
                self.apply(ALU32 | *operator as u8, RESULT, right);
            }
            Value::Choice(test, first, second) => {
                let (otherwise, end) = (self.label(), self.label());
                self.branch(test, false, otherwise)?;
                self.value(first)?;
                self.jump(JUMP, 0, Operand::Number(0), end);
                self.place(otherwise);
                self.value(second)?;
                self.place(end);
            }
        }
        Ok(())
    }

    fn input(&mut self, register: u8, offset: usize) -> Result<()> {
        self.code.push(instruction(LOAD_WORD, register, INPUT, i16::try_from(offset)?, 0));
        Ok(())
    }

    /// The length is read anew each time, so that the verifier has nothing to keep apart between paths.
    fn load(&mut self, offset: &Value, size: u32) -> Result<()> {
        let (opcode, reach) = (
            match size {
                1 => 0x71,
                2 => 0x69,
                _ => LOAD_WORD,
            },
            u32::try_from(FILTER_REACH)?,
        );
        if let Value::Number(offset) = *offset {
            ensure!(offset <= reach - size, "it reads past the limit of {reach} bytes");
            self.input(CAPTURED, offset_of!(FilterInput, captured))?;
            self.no_match_if(CAPTURED, Comparison::Below, Operand::Number(offset + size));
            self.code.push(instruction(opcode, RESULT, FRAME, i16::try_from(offset)?, 0));
        } else {
            self.value(offset)?;
            self.input(CAPTURED, offset_of!(FilterInput, captured))?;
            // No frame is shorter than its Ethernet header.
            self.apply(ALU32 | Operator::Subtract as u8, CAPTURED, Operand::Number(size));
            self.no_match_if(CAPTURED, Comparison::Below, Operand::Register(RESULT));
            self.apply(ALU64 | Operator::And as u8, RESULT, Operand::Number(reach - 1));
            self.apply(ALU64 | Operator::Add as u8, RESULT, Operand::Register(FRAME));
            self.code.push(instruction(opcode, RESULT, RESULT, 0, 0));
        }
        if size > 1 {
            self.code.push(instruction(TO_BIG_ENDIAN, RESULT, 0, 0, 8 * size));
        }
        Ok(())
    }
}
