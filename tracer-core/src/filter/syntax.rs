//! The grammar of pcap-filter(7).

use anyhow::{Result, anyhow};

use super::{
    constants,
    expression::{Comparison, Operator},
};

pub enum Syntax {
    Everything,
    And(Box<Self>, Box<Self>),
    Or(Box<Self>, Box<Self>),
    Not(Box<Self>),
    /// Qualifiers inside it do not carry over to what follows.
    Group(Box<Self>),
    Qualified(Qualifiers, Box<Self>),
    /// It takes the last qualifiers before it.
    Id(Id),
    Protocol(String),
    /// A word such as `vlan` or `less`, with its number.
    Keyword(String, Option<u32>),
    /// With the kind of frame.
    Llc(Option<String>),
    /// With the protocol before it.
    Cast(Option<String>, Cast),
    Relation(Comparison, Arithmetic, Arithmetic),
}

#[derive(Clone, Copy)]
pub enum Cast {
    Broadcast,
    Multicast,
}

#[derive(Clone)]
pub struct Qualifiers {
    pub protocol: Option<String>,
    pub direction: Direction,
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Source,
    Destination,
    Either,
    Both,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Host,
    Net,
    Port,
    PortRange,
    Protocol,
    ProtocolChain,
}

pub struct Id {
    pub text: String,
    pub mask: Option<Mask>,
}

pub enum Mask {
    Length(u32),
    Address(String),
}

pub enum Arithmetic {
    Number(u32),
    Length,
    Load { protocol: String, index: Box<Self>, size: u32 },
    Binary(Operator, Box<Self>, Box<Self>),
}

fn binary(operator: Operator, left: Arithmetic, right: Arithmetic) -> Arithmetic {
    Arithmetic::Binary(operator, left.into(), right.into())
}

/// As C writes them.
pub fn number(text: &str) -> Option<u32> {
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => u32::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }).ok(),
    }
}

/// `text` is in lower case.
pub fn parse(text: &str) -> Result<Syntax> {
    grammar::filter(text).map_err(|error| match text[error.location.offset..].trim() {
        "" => anyhow!("syntax error: it ends too soon"),
        rest => anyhow!("syntax error at \"{rest}\""),
    })
}

peg::parser!(grammar grammar() for str {
    rule _ = [c if c.is_whitespace()]*
    rule letter() = ['a'..='z' | '0'..='9' | '_' | '.' | '-']
    /// A word that does not fit is an error where it starts.
    rule one_of(words: &[&str]) -> &'input str
        = word:quiet!{word:$(letter()+) {? words.contains(&word).then_some(word).ok_or("") }} !":" _ { word }
    rule is(word: &'static str) = one_of(&[word])
    rule and() = is("and") / "&&" _
    rule or() = is("or") / "||" _
    rule not() = is("not") / "!" !"=" _
    rule protocol() -> String = word:one_of(constants::PROTOCOLS) { word.to_owned() }
        / one_of(constants::LINK_LAYERS) { "ether".to_owned() }

    pub rule filter() -> Syntax = _ syntax:expression()? ![_] { syntax.unwrap_or(Syntax::Everything) }

    /// `and` and `or` rank the same.
    rule expression() -> Syntax = first:term() rest:(is_and:(and() { true } / or() { false }) term:term() { (is_and, term) })* {
        rest.into_iter().fold(first, |left, (is_and, right)| {
            (if is_and { Syntax::And } else { Syntax::Or })(left.into(), right.into())
        })
    }

    rule negated(inner: rule<Syntax>) -> Syntax = nots:$(not())* inner:inner() {
        if nots.len() % 2 == 1 { Syntax::Not(inner.into()) } else { inner }
    }

    rule term() -> Syntax = negated(<primitive()>)

    rule primitive() -> Syntax
        = left:arithmetic() comparison:comparison() _ right:arithmetic() { Syntax::Relation(comparison, left, right) }
        / qualifiers:qualifiers() ids:negated(<ids()>) { Syntax::Qualified(qualifiers, ids.into()) }
        / protocol:protocol()? cast:cast() { Syntax::Cast(protocol, cast) }
        / protocol:protocol() { Syntax::Protocol(protocol) }
        / word:one_of(&["less", "greater", "ifindex"]) value:number() { Syntax::Keyword(word.to_owned(), Some(value)) }
        / word:one_of(&["vlan", "mpls", "pppoes", "geneve", "vxlan"]) id:number()? { Syntax::Keyword(word.to_owned(), id) }
        / word:one_of(&["inbound", "outbound", "pppoed"]) { Syntax::Keyword(word.to_owned(), None) }
        / is("llc") kind:(!one_of(constants::RESERVED) kind:name() { kind })? { Syntax::Llc(kind) }
        / ids()

    rule cast() -> Cast = is("broadcast") { Cast::Broadcast } / is("multicast") { Cast::Multicast }

    rule qualifiers() -> Qualifiers = protocol:protocol()? rest:(
        direction:direction() kind:kind()? { (direction, kind.unwrap_or(Kind::Host)) }
        / kind:(kind() / is("proto") { Kind::Protocol } / is("protochain") { Kind::ProtocolChain }) { (Direction::Either, kind) }
    ) { Qualifiers { protocol, direction: rest.0, kind: rest.1 } }

    rule direction() -> Direction
        = (is("src") or() is("dst") / is("dst") or() is("src")) { Direction::Either }
        / (is("src") and() is("dst") / is("dst") and() is("src")) { Direction::Both }
        / is("src") { Direction::Source }
        / is("dst") { Direction::Destination }

    rule kind() -> Kind
        = is("host") { Kind::Host } / is("net") { Kind::Net } / is("port") { Kind::Port } / is("portrange") { Kind::PortRange }

    rule ids() -> Syntax
        = "(" _ inner:expression() ")" _ { Syntax::Group(inner.into()) }
        / !one_of(constants::RESERVED) "\\"? text:name() mask:mask()? { Syntax::Id(Id { text, mask }) }

    rule name() -> String = text:$((letter() / ":")+) _ { text.to_owned() }

    rule mask() -> Mask = "/" _ length:number() { Mask::Length(length) } / is("mask") address:name() { Mask::Address(address) }

    rule comparison() -> Comparison
        = ">=" { Comparison::AtLeast } / "<=" { Comparison::AtMost } / ">" { Comparison::Above } / "<" { Comparison::Below }
        / "!=" { Comparison::Unequal } / "=" "="? { Comparison::Equal }

    rule number() -> u32 = value:quiet!{
        digits:$(['0'..='9'] ['0'..='9' | 'a'..='f' | 'x']*) !"." {? super::number(digits).ok_or("") }
        / word:$(['a'..='z'] letter()*) {? constants::named(word).ok_or("") }
    } _ { value }

    rule arithmetic() -> Arithmetic = precedence! {
        left:(@) "|" !"|" _ right:@ { binary(Operator::Or, left, right) }
        --
        left:(@) "&" !"&" _ right:@ { binary(Operator::And, left, right) }
        --
        left:(@) "<<" _ right:@ { binary(Operator::ShiftLeft, left, right) }
        left:(@) ">>" _ right:@ { binary(Operator::ShiftRight, left, right) }
        --
        left:(@) "+" _ right:@ { binary(Operator::Add, left, right) }
        left:(@) "-" _ right:@ { binary(Operator::Subtract, left, right) }
        --
        left:(@) "*" _ right:@ { binary(Operator::Multiply, left, right) }
        left:(@) "/" _ right:@ { binary(Operator::Divide, left, right) }
        --
        operand:operand() { operand }
    }

    /// libpcap gives `%` and `^` no rank, so each takes all that follows it.
    rule operand() -> Arithmetic = signs:$("-" _)* atom:atom() rest:(
        operator:("%" { Operator::Remainder } / "^" { Operator::Xor }) _ right:arithmetic() { (operator, right) }
    )? {
        let value = match rest {
            Some((operator, right)) => binary(operator, atom, right),
            None => atom,
        };
        if signs.len() % 2 == 1 { binary(Operator::Subtract, Arithmetic::Number(0), value) } else { value }
    }

    rule atom() -> Arithmetic
        = protocol:protocol() "[" _ index:arithmetic() size:(":" _ size:number() { size })? "]" _ {
            Arithmetic::Load { protocol, index: index.into(), size: size.unwrap_or(1) }
        }
        / value:number() { Arithmetic::Number(value) }
        / ("length" / "len") !['a'..='z' | '0'..='9'] _ { Arithmetic::Length }
        / "(" _ inner:arithmetic() ")" _ { inner }
});
