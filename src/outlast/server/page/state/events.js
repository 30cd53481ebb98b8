// How the state and the client tell the views of a change, without importing them.
//
// chats:   a conversation or a message has changed
// models:  the list of models, or the choice among them, has changed
// storage: saving what is named in `kept` has failed with `error`, or has worked

const bus = new EventTarget();

export function emit(name, detail) {
  bus.dispatchEvent(new CustomEvent(name, { detail }));
}

export function on(name, listener) {
  bus.addEventListener(name, ({ detail }) => listener(detail));
}
