//! Answers that no DNS server should give.

const HEADER_BYTES: usize = 12;
/// Type A, class IN, a TTL of 30 s and four bytes of data.
const ADDRESS_RECORD: [u8; 10] = [0, 1, 0, 1, 0, 0, 0, 30, 0, 4];

/// The query's header and question, as the start of an answer with this many records.
fn begin(query: &[u8], records: u16) -> Option<Vec<u8>> {
    let name_bytes = query.get(HEADER_BYTES..)?.iter().position(|&byte| byte == 0)? + 1;
    let question = query.get(HEADER_BYTES..HEADER_BYTES + name_bytes + 4)?;
    Some([&query[..2], &[0x81, 0x80, 0, 1], &records.to_be_bytes(), &[0; 4], question].concat())
}

/// Its record's name is a pointer to itself, and its data is cut short.
pub fn malformed(query: &[u8]) -> Option<Vec<u8>> {
    let answer = begin(query, 1)?;
    let pointer = 0xc000 | u16::try_from(answer.len()).ok()?;
    Some([&answer[..], &pointer.to_be_bytes(), &ADDRESS_RECORD, &[192]].concat())
}

/// About 8,000 bytes, whatever size the query allows.
pub fn oversized(query: &[u8]) -> Option<Vec<u8>> {
    const RECORDS: u16 = 500;
    let record = |number: u16| [&[0xc0, 12][..], &ADDRESS_RECORD, &[198, 19], &number.to_be_bytes()].concat();
    Some(begin(query, RECORDS)?.into_iter().chain((0..RECORDS).flat_map(record)).collect())
}
