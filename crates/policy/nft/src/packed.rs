//! Stores a rule's expressions in one allocation.
//!
//! The agent keeps every installed rule, in order to detect drift. The 4,100 rules of 1,000 policies on one
//! pod take 0.3 MiB in this form and 21 MiB as [`Expression`]s, and the chart requests 48 MiB in all.

use std::fmt;

use crate::state::{Expression, Value, Verdict};

const PLAIN: u8 = 0;
const DATA: u8 = 1;
const VERDICT: u8 = 2;
const VERDICT_WITH_CHAIN: u8 = 3;

/// The bytes hold each expression's name and attribute count, and then each attribute's number, kind and
/// value. Netlink's own lengths have 16 bits, so 16 bits hold any of them.
#[derive(Clone, Eq)]
pub(crate) struct PackedRule(Box<[u8]>);

impl PackedRule {
    pub fn expressions(&self) -> Vec<Expression> {
        let mut reader = Reader(&self.0);
        std::iter::from_fn(|| reader.expression()).collect()
    }
}

impl FromIterator<Expression> for PackedRule {
    fn from_iter<I: IntoIterator<Item = Expression>>(expressions: I) -> Self {
        let mut packed = Vec::new();
        let put = |packed: &mut Vec<u8>, bytes: &[u8]| {
            packed.extend((bytes.len() as u16).to_ne_bytes());
            packed.extend(bytes);
        };
        for Expression { name, attributes } in expressions {
            put(&mut packed, name.as_bytes());
            packed.extend((attributes.len() as u16).to_ne_bytes());
            for (attribute, value) in attributes {
                let (kind, bytes) = match value {
                    Value::Plain(bytes) => (PLAIN, bytes),
                    Value::Data(bytes) => (DATA, bytes),
                    Value::Verdict(Verdict { code, chain: None }) => (VERDICT, code.to_ne_bytes().into()),
                    Value::Verdict(Verdict {
                        code,
                        chain: Some(chain),
                    }) => (
                        VERDICT_WITH_CHAIN,
                        [&code.to_ne_bytes(), chain.as_bytes()].concat(),
                    ),
                };
                packed.extend(attribute.to_ne_bytes());
                packed.push(kind);
                put(&mut packed, &bytes);
            }
        }
        Self(packed[..].into())
    }
}

impl PartialEq for PackedRule {
    /// Equal expressions can differ in their bytes.
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || self.expressions() == other.expressions()
    }
}

impl fmt::Debug for PackedRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.expressions().fmt(f)
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn expression(&mut self) -> Option<Expression> {
        let name = String::from_utf8_lossy(self.bytes()?).into();
        let attributes = (0..self.number()?).map(|_| Some((self.number()?, self.value()?)));
        Some(Expression {
            name,
            attributes: attributes.collect::<Option<_>>()?,
        })
    }

    fn value(&mut self) -> Option<Value> {
        let kind = *self.0.split_off_first()?;
        let bytes = self.bytes()?;
        Some(match kind {
            PLAIN => Value::Plain(bytes.into()),
            DATA => Value::Data(bytes.into()),
            _ => {
                let (code, chain) = bytes.split_first_chunk()?;
                let chain = match kind {
                    VERDICT_WITH_CHAIN => Some(String::from_utf8_lossy(chain).into()),
                    _ => None,
                };
                Value::Verdict(Verdict {
                    code: i32::from_ne_bytes(*code),
                    chain,
                })
            }
        })
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = usize::from(self.number()?);
        self.0.split_off(..length)
    }

    fn number(&mut self) -> Option<u16> {
        Some(u16::from_ne_bytes(self.0.split_off(..2)?.try_into().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_value_comes_back_from_a_few_bytes() {
        let verdict = |chain: Option<&str>| {
            Value::Verdict(Verdict {
                code: -3,
                chain: chain.map(Into::into),
            })
        };
        let values = [
            Value::number(7),
            Value::Data(vec![]),
            verdict(None),
            verdict(Some("")),
            verdict(Some("in")),
        ];
        let expressions = vec![
            Expression {
                name: String::new(),
                attributes: [].into(),
            },
            Expression {
                name: "cmp".into(),
                attributes: (300..).zip(values).collect(),
            },
        ];
        let packed = PackedRule::from_iter(expressions.clone());
        assert_eq!((packed.expressions(), packed.0.len()), (expressions, 54));
    }
}
