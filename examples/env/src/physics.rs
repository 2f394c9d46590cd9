//! A pole on a cart, after Barto, Sutton and Anderson (1983). Units are SI.

const GRAVITY: f64 = 9.8;
const CART_MASS: f64 = 1.0;
const POLE_MASS: f64 = 0.1;
/// From the hinge to the pole's centre of mass.
const HALF_LENGTH: f64 = 0.5;
const STRONGEST_PUSH: f64 = 10.0;
const TIME_STEP: f64 = 0.02;
const END_OF_TRACK: f64 = 2.4;
const STEEPEST_ANGLE: f64 = 12f64.to_radians();

/// The cart's position and speed, and the pole's angle and spin.
pub type Cart = [f64; 4];

pub fn is_standing([position, _, angle, _]: Cart) -> bool {
    position.abs() <= END_OF_TRACK && angle.abs() <= STEEPEST_ANGLE
}

/// The cart one time step later. `push` is a fraction of the strongest one, to the right.
pub fn advance([position, speed, angle, spin]: Cart, push: f64) -> Cart {
    let (mass, (sin, cos)) = (CART_MASS + POLE_MASS, angle.sin_cos());
    let drive = (STRONGEST_PUSH * push + POLE_MASS * HALF_LENGTH * spin * spin * sin) / mass;
    let inertia = HALF_LENGTH * (4.0 / 3.0 - POLE_MASS * cos * cos / mass);
    let turning = (GRAVITY * sin - cos * drive) / inertia;
    let acceleration = drive - POLE_MASS * HALF_LENGTH * turning * cos / mass;
    [
        position + TIME_STEP * speed,
        speed + TIME_STEP * acceleration,
        angle + TIME_STEP * spin,
        spin + TIME_STEP * turning,
    ]
}
