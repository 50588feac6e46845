//! A stand-in for computenetwork.dll; not shipped.
