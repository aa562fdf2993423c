CREATE FUNCTION tens_handler(internal) RETURNS table_am_handler
    LANGUAGE c AS 'MODULE_PATHNAME', 'handler_wrapper';
CREATE ACCESS METHOD tens TYPE TABLE HANDLER tens_handler;

CREATE FUNCTION tens_batches() RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'batches_wrapper';
COMMENT ON FUNCTION tens_batches IS 'how many batches the access method has stored for this connection';
