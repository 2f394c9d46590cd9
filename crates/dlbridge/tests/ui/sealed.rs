use dlbridge::{IntoArgs, Result, TypedClosure, Value, ValueRef};

struct Mine;

impl TypedClosure<()> for Mine {
    fn call_with(&self, _: &[ValueRef]) -> Result<Value> {
        Ok(Value::NONE)
    }
}

impl IntoArgs for Mine {
    fn lend<R>(self, call: impl FnOnce(&[ValueRef]) -> Result<R>) -> Result<R> {
        call(&[])
    }
}

fn main() {}
