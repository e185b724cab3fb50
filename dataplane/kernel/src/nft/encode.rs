//! The only calls into libnftnl, whose safe wrapper lacks maps, numgen, dynset and fib.
//!
//! libnftnl checks few sizes, so this module checks them before each call.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};

use nftnl::nftnl_sys::*;

use super::Value;

/// With more elements a message could exceed 64 KiB, where netlink silently truncates the list.
pub const MAX_ELEMENTS: usize = 128;
const MAX_EXPRESSIONS: usize = 64;
const MAX_ATTRIBUTES: usize = 16;
const MAX_ATTRIBUTE: usize = 256;
/// Room for the largest message that the limits above allow.
const SCRATCH: usize = (MAX_ELEMENTS + 1) * MAX_ATTRIBUTES * (MAX_ATTRIBUTE + 16);

#[derive(Clone, Debug)]
pub struct Attribute {
    id: u16,
    data: Data,
}

#[derive(Clone, Debug)]
enum Data {
    /// libnftnl's setters ignore the given length and copy the field's size. A `Value` is larger than any field.
    Fixed(Value),
    /// With a zero byte after it, for the setters that expect one.
    Sized { bytes: Vec<u8>, length: usize },
    /// For a setter that keeps the pointer, and later frees it.
    Given(Vec<u8>),
    /// For a setter that takes over an expression.
    Expression(Expression),
}

pub fn bytes(id: impl Into<u32>, value: &[u8]) -> Attribute {
    Attribute { id: id.into() as u16, data: Data::Fixed(Value::of(value)) }
}

pub fn number(id: impl Into<u32>, value: u32) -> Attribute {
    bytes(id, &value.to_ne_bytes())
}

pub fn text(id: impl Into<u32>, value: &str) -> Attribute {
    blob(id, &[value.as_bytes(), &[0]].concat())
}

/// For names and userdata, which libnftnl copies to the heap.
pub fn blob(id: impl Into<u32>, value: &[u8]) -> Attribute {
    assert!(value.len() <= MAX_ATTRIBUTE, "an nftables name or userdata of {} bytes", value.len());
    Attribute { id: id.into() as u16, data: Data::Sized { bytes: [value, &[0]].concat(), length: value.len() } }
}

/// For the data of an iptables match.
pub fn given(id: impl Into<u32>, value: &[u8]) -> Attribute {
    assert!(value.len() <= MAX_ATTRIBUTE, "an iptables match of {} bytes", value.len());
    Attribute { id: id.into() as u16, data: Data::Given(value.into()) }
}

/// For the state that each element of a dynamic set keeps.
pub fn inner(id: impl Into<u32>, expression: Expression) -> Attribute {
    assert!(expression.attributes.iter().all(|it| matches!(it.data, Data::Fixed(_))));
    Attribute { id: id.into() as u16, data: Data::Expression(expression) }
}

#[derive(Clone, Debug)]
pub struct Expression {
    pub name: &'static str,
    pub attributes: Vec<Attribute>,
}

#[derive(Clone, Copy)]
pub enum Object<'a> {
    Table,
    Chain,
    Set,
    Rule(&'a [Expression]),
    Elements(&'a [Vec<Attribute>]),
}

#[derive(Clone, Copy)]
pub struct Header {
    pub command: u16,
    pub family: u16,
    pub flags: u16,
    pub sequence: u32,
}

/// Writes messages one at a time. `u32` gives the buffer netlink's alignment.
pub struct Encoder(Vec<u32>);

impl Encoder {
    pub fn new() -> Self {
        Self(Vec::with_capacity(SCRATCH / 4))
    }

    pub fn begin(&mut self) -> &[u8] {
        // SAFETY: the buffer has room for the header that the call writes and returns.
        unsafe {
            let message = nftnl_batch_begin(self.0.as_mut_ptr().cast(), 0);
            self.written(message)
        }
    }

    pub fn end(&mut self) -> &[u8] {
        // SAFETY: as in `begin`.
        unsafe {
            let message = nftnl_batch_end(self.0.as_mut_ptr().cast(), 0);
            self.written(message)
        }
    }

    pub fn message(&mut self, header: Header, object: Object, attributes: &[Attribute]) -> &[u8] {
        let Header { command, family, flags, sequence } = header;
        // SAFETY: the limits asserted here and in `filled` keep the message within the buffer. Each object
        // comes from its own allocator and is freed once, by us or by the parent that it was added to.
        unsafe {
            let message = nftnl_nlmsg_build_hdr(self.0.as_mut_ptr().cast(), command, family, flags, sequence);
            match object {
                Object::Table => {
                    let table = filled(nftnl_table_alloc(), nftnl_table_set_data, attributes);
                    nftnl_table_nlmsg_build_payload(message, table);
                    nftnl_table_free(table);
                }
                Object::Chain => {
                    let chain = filled(nftnl_chain_alloc(), nftnl_chain_set_data, attributes);
                    nftnl_chain_nlmsg_build_payload(message, chain);
                    nftnl_chain_free(chain);
                }
                Object::Set => {
                    let set = filled(nftnl_set_alloc(), nftnl_set_set_data, attributes);
                    nftnl_set_nlmsg_build_payload(message, set);
                    nftnl_set_free(set);
                }
                Object::Rule(expressions) => {
                    assert!(expressions.len() <= MAX_EXPRESSIONS);
                    let rule = filled(nftnl_rule_alloc(), nftnl_rule_set_data, attributes);
                    for expression in expressions {
                        nftnl_rule_add_expr(rule, allocated(expression));
                    }
                    nftnl_rule_nlmsg_build_payload(message, rule);
                    nftnl_rule_free(rule);
                }
                Object::Elements(elements) => {
                    assert!(elements.len() <= MAX_ELEMENTS);
                    let set = filled(nftnl_set_alloc(), nftnl_set_set_data, attributes);
                    for element in elements {
                        nftnl_set_elem_add(set, filled(nftnl_set_elem_alloc(), nftnl_set_elem_set, element));
                    }
                    nftnl_set_elems_nlmsg_build_payload(message, set);
                    nftnl_set_free(set);
                }
            }
            self.written(message)
        }
    }

    /// # Safety
    /// `message` must be a complete message in this encoder's buffer.
    unsafe fn written(&self, message: *const libc::nlmsghdr) -> &[u8] {
        // SAFETY: libmnl writes every byte of a message, padding included.
        unsafe { std::slice::from_raw_parts(message.cast(), (*message).nlmsg_len as usize) }
    }
}

/// The caller must hand it to a parent, which frees it.
fn allocated(Expression { name, attributes }: &Expression) -> *mut nftnl_expr {
    let name = CString::new(*name).unwrap_or_default();
    // SAFETY: the object is newly allocated, and this is its setter.
    unsafe { filled(nftnl_expr_alloc(name.as_ptr()), nftnl_expr_set, attributes) }
}

type Setter<T> = unsafe extern "C" fn(*mut T, u16, *const c_void, u32) -> c_int;

/// # Safety
/// `object` must be null or newly allocated, and `set` must be its setter.
unsafe fn filled<T>(object: *mut T, set: Setter<T>, attributes: &[Attribute]) -> *mut T {
    assert!(!object.is_null(), "libnftnl is out of memory");
    assert!(attributes.len() <= MAX_ATTRIBUTES);
    for Attribute { id, data } in attributes {
        let (start, length) = match data {
            Data::Fixed(value) => (value.as_ptr(), value.as_bytes().len()),
            Data::Sized { bytes, length } => (bytes.as_ptr(), *length),
            Data::Expression(expression) => (allocated(expression).cast_const().cast(), 0),
            // SAFETY: the new allocation has room for the bytes, and the setter frees it with the C library's `free`.
            Data::Given(bytes) => unsafe {
                let copy = libc::malloc(bytes.len()).cast::<u8>();
                assert!(!copy.is_null(), "libnftnl is out of memory");
                copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                (copy.cast_const(), bytes.len())
            },
        };
        // SAFETY: the setter reads from `start`, and `Data` says why that stays in bounds.
        let status = unsafe { set(object, *id, start.cast(), length as u32) };
        assert!(status == 0, "libnftnl refused attribute {id}");
    }
    object
}
