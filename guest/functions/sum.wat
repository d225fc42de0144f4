;; Adds the range's 64-bit words, as the built-in `sum` does.
(module
  (import "brickvm" "size" (func $size (result i64)))
  (import "brickvm" "read" (func $read (param i64 i32 i32)))
  ;; A chunk of 256 KiB, and room for padding.
  (memory (export "memory") 5)

  (func (export "run") (result i64)
    (local $offset i64) (local $left i64) (local $length i32) (local $at i32)
    (local $even v128) (local $odd v128)
    (local.set $left (call $size))
    (loop $chunks
      (local.set $length
        (select (i32.const 0x40000) (i32.wrap_i64 (local.get $left))
          (i64.gt_u (local.get $left) (i64.const 0x40000))))
      (call $read (local.get $offset) (i32.const 0) (local.get $length))
      ;; The loop below takes 32 bytes at a time.
      (memory.fill (local.get $length) (i32.const 0) (i32.const 32))
      (local.set $at (i32.const 0))
      (loop $words
        (local.set $even (i64x2.add (local.get $even) (v128.load (local.get $at))))
        (local.set $odd (i64x2.add (local.get $odd) (v128.load offset=16 (local.get $at))))
        (local.set $at (i32.add (local.get $at) (i32.const 32)))
        (br_if $words (i32.lt_u (local.get $at) (local.get $length))))
      (local.set $offset (i64.add (local.get $offset) (i64.extend_i32_u (local.get $length))))
      (local.set $left (i64.sub (local.get $left) (i64.extend_i32_u (local.get $length))))
      (br_if $chunks (i64.ne (local.get $left) (i64.const 0))))
    (local.set $even (i64x2.add (local.get $even) (local.get $odd)))
    (i64.add (i64x2.extract_lane 0 (local.get $even)) (i64x2.extract_lane 1 (local.get $even)))))
