;; Returns the offset in the range at which the argument first occurs, or -1.
(module
  (import "brickvm" "size" (func $size (result i64)))
  (import "brickvm" "read" (func $read (param i64 i32 i32)))
  (import "brickvm" "argument" (func $argument (param i32 i32) (result i32)))
  ;; A chunk of 256 KiB with its overlap, and from 0x60000 on, the argument.
  (memory (export "memory") 7)

  ;; Returns whether the $length bytes at $at are the argument.
  (func $matches (param $at i32) (param $length i32) (result i32)
    (loop $bytes
      (if (i32.eqz (local.get $length)) (then (return (i32.const 1))))
      (local.set $length (i32.sub (local.get $length) (i32.const 1)))
      (br_if $bytes
        (i32.eq (i32.load8_u (i32.add (local.get $at) (local.get $length)))
                (i32.load8_u offset=0x60000 (local.get $length)))))
    (i32.const 0))

  ;; Returns the next multiple of 16 from $at on whose 16 places include one that has the
  ;; argument's first and last byte, or at least $end.
  (func $skip (param $at i32) (param $end i32) (param $last i32) (result i32)
    (local $firsts v128) (local $lasts v128)
    (local.set $firsts (v128.load8_splat (i32.const 0x60000)))
    (local.set $lasts (v128.load8_splat offset=0x60000 (local.get $last)))
    (block $found
      (loop $blocks
        (br_if $found (v128.any_true (v128.and
          (i8x16.eq (local.get $firsts) (v128.load (local.get $at)))
          (i8x16.eq (local.get $lasts) (v128.load (i32.add (local.get $at) (local.get $last)))))))
        (local.set $at (i32.add (local.get $at) (i32.const 16)))
        (br_if $blocks (i32.lt_u (local.get $at) (local.get $end)))))
    (local.get $at))

  (func (export "run") (result i64)
    (local $offset i64) (local $left i64) (local $length i32) (local $last i32)
    (local $places i32) (local $at i32)
    (local.set $length (call $argument (i32.const 0x60000) (i32.const 0x10000)))
    (if (i32.eqz (local.get $length)) (then (return (i64.const 0))))
    (local.set $last (i32.sub (local.get $length) (i32.const 1)))
    ;; The number of places at which a match could start.
    (local.set $left (i64.sub (call $size) (i64.extend_i32_u (local.get $last))))
    (loop $chunks
      (if (i64.le_s (local.get $left) (i64.const 0)) (then (return (i64.const -1))))
      (local.set $places
        (select (i32.const 0x40000) (i32.wrap_i64 (local.get $left))
          (i64.gt_u (local.get $left) (i64.const 0x40000))))
      (call $read (local.get $offset) (i32.const 0) (i32.add (local.get $places) (local.get $last)))
      (local.set $at (i32.const 0))
      (block $chunk_done
        (loop $candidates
          (if (i32.eqz (i32.and (local.get $at) (i32.const 15)))
            (then (local.set $at (call $skip (local.get $at) (local.get $places) (local.get $last)))))
          (br_if $chunk_done (i32.ge_u (local.get $at) (local.get $places)))
          (if (call $matches (local.get $at) (local.get $length))
            (then (return (i64.add (local.get $offset) (i64.extend_i32_u (local.get $at))))))
          (local.set $at (i32.add (local.get $at) (i32.const 1)))
          (br $candidates)))
      (local.set $offset (i64.add (local.get $offset) (i64.extend_i32_u (local.get $places))))
      (local.set $left (i64.sub (local.get $left) (i64.extend_i32_u (local.get $places))))
      (br $chunks))
    (unreachable)))
